// What happens to a row of sums before it is rounded: the bias, and an expert's nonlinearity.

enum { GATE_RUN = 8 };  // gate and up columns take turns in runs of this many
enum Kind { NONE, RELU2, SIGMOID_GATE, GELU_GATE };

typedef struct {
    int64_t kind;
    float alpha, beta, limit;
} Nonlinearity;

INLINE bool is_gated(Nonlinearity f) { return f.kind >= SIGMOID_GATE; }

// `count` results. With a gate they take twice as many sums, and `up_bias`.
INLINE void finish(float *restrict y, const float *sums, const float *bias, const float *up_bias,
                   int count, Nonlinearity f) {
    if (!is_gated(f)) {
        for (int i = 0; i < count; i++) y[i] = sums[i] + bias[i];
        if (f.kind == RELU2)
            for (int i = 0; i < count; i++) y[i] = y[i] < 0 ? 0 : y[i] * y[i];
        return;
    }
    for (int i = 0; i < count; i++) {
        const float *pair = sums + i + i / GATE_RUN * GATE_RUN;
        float gate = pair[0] + bias[i], up = pair[GATE_RUN] + up_bias[i];
        gate = gate > f.limit ? f.limit : gate;  // comparisons keep NaN
        up = up > f.limit ? f.limit : up < -f.limit ? -f.limit : up;
        // (1 + tanh(z)) / 2 is sigmoid(2 z), and the slope is 2 sqrt(2 / pi).
        float z = f.kind == GELU_GATE ? 1.5957691216f * gate * (1 + 0.044715f * gate * gate)
                                      : f.alpha * gate;
        y[i] = gate / (1 + expf(-z)) * (up + f.beta);
    }
}
