// Rows dealt into tasks: all of a dense layer's, or the pairs that each expert gets.
// A pair is one slot of one token: number token * top_k + slot.

enum { TILE_ROWS = 6, TASK_ROWS = 258 };

typedef struct {
    int64_t expert, row, rows;
} Task;

// Tasks share `rows` evenly, in whole tiles.
INLINE int64_t task_height(int64_t rows) {
    return TILE_ROWS * ceil_div(rows, TILE_ROWS * ceil_div(rows, TASK_ROWS));
}

INLINE Task nth_task(int64_t expert, int64_t first_row, int64_t rows, int64_t n) {
    const int64_t height = task_height(rows);
    return (Task){expert, first_row + n * height, least(rows - n * height, height)};
}

typedef struct {
    const int64_t *ids, *map;  // `map` may be NULL
    const float *weights;      // may be NULL
    void *out;
    int64_t *scratch;  // experts + 4 * tokens * top_k words
    int64_t tokens, top_k, experts, named;
} Route;

typedef struct {
    const int64_t *pairs;  // of each row, in the order of their experts
    const Task *tasks;
    int64_t rows, task_count;
} Grouping;

// Or -1, if it is not here.
INLINE int64_t expert_of(const Route *r, int64_t pair) {
    int64_t id = r->ids[pair];
    if (r->map) id = id >= 0 && id < r->named ? r->map[id] : -1;
    return id >= 0 && id < r->experts ? id : -1;
}

static Grouping sort_pairs(const Route *r) {
    const int64_t count = r->tokens * r->top_k;
    int64_t *next_row = r->scratch, *pairs = next_row + r->experts, expert;
    Task *tasks = (Task *)(pairs + count);
    Grouping grouping = {pairs, tasks, 0, 0};
    memset(next_row, 0, r->experts * sizeof *next_row);
    for (int64_t pair = 0; pair < count; pair++)
        if ((expert = expert_of(r, pair)) >= 0) next_row[expert]++;
    for (expert = 0; expert < r->experts; expert++) {
        const int64_t rows = next_row[expert];
        for (int64_t n = 0; rows && n * task_height(rows) < rows; n++)
            tasks[grouping.task_count++] = nth_task(expert, grouping.rows, rows, n);
        next_row[expert] = grouping.rows;
        grouping.rows += rows;
    }
    for (int64_t pair = 0; pair < count; pair++)
        if ((expert = expert_of(r, pair)) >= 0) pairs[next_row[expert]++] = pair;
    return grouping;
}

// out [tokens, width] = the sum over slots of weight * rows [pairs, width], in slot order.
static void mix(const Route *r, const void *rows, int64_t width, enum Dtype dtype, int threads) {
#pragma omp parallel for collapse(2) num_threads(threads) if (r->tokens > 4)
    for (int64_t token = 0; token < r->tokens; token++)
        for (int64_t start = 0; start < width; start += SEGMENT) {
            float total[SEGMENT] = {0}, values[SEGMENT];
            const int count = least(width - start, SEGMENT);
            for (int64_t pair = token * r->top_k; pair < (token + 1) * r->top_k; pair++) {
                if (expert_of(r, pair) < 0) continue;
                const float weight = r->weights ? r->weights[pair] : 1;
                load_values(values, rows, pair * width + start, count, dtype);
                for (int i = 0; i < count; i++) total[i] += weight * values[i];
            }
            store_values(total, r->out, token * width + start, count, dtype);
        }
}
