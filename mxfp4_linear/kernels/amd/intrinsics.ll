; LLVM intrinsics that Gluon lacks in some Triton we support. `intrinsics.py` says what each does.
; Unlike inline assembly, the compiler sees through these, and so gives them their wait states.

declare i32 @llvm.amdgcn.workitem.id.x()
declare i32 @llvm.amdgcn.readfirstlane.i32(i32)
declare void @llvm.amdgcn.sched.barrier(i32)
declare <2 x i16> @llvm.umax.v2i16(<2 x i16>, <2 x i16>)
declare {i32, i32} @llvm.amdgcn.permlane16.swap(i32, i32, i1, i1)
declare {i32, i32} @llvm.amdgcn.permlane32.swap(i32, i32, i1, i1)
declare <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32, float, i32)
declare i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.bf16(i32, <2 x bfloat>, float, i32)
declare <2 x i16> @llvm.amdgcn.cvt.scalef32.pk.fp8.bf16(<2 x i16>, <2 x bfloat>, float, i1)

define i32 @mxfp4_wave() alwaysinline convergent {
  %thread = call i32 @llvm.amdgcn.workitem.id.x()
  %first = call i32 @llvm.amdgcn.readfirstlane.i32(i32 %thread)
  %wave = lshr i32 %first, 6
  ret i32 %wave
}

define i32 @mxfp4_keep_order() alwaysinline convergent {
  call void @llvm.amdgcn.sched.barrier(i32 0)
  ret i32 0
}

define i32 @mxfp4_from_here(i32 %word) alwaysinline {
  %same = call i32 asm sideeffect "", "=v,0"(i32 %word)
  ret i32 %same
}

define i32 @mxfp4_larger_halves(i32 %a, i32 %b) alwaysinline {
  %a2 = bitcast i32 %a to <2 x i16>
  %b2 = bitcast i32 %b to <2 x i16>
  %larger = call <2 x i16> @llvm.umax.v2i16(<2 x i16> %a2, <2 x i16> %b2)
  %word = bitcast <2 x i16> %larger to i32
  ret i32 %word
}

define i64 @mxfp4_interleave(i32 %a, i32 %b) alwaysinline convergent {
  %near = call {i32, i32} @llvm.amdgcn.permlane16.swap(i32 %a, i32 %b, i1 false, i1 false)
  %a1 = extractvalue {i32, i32} %near, 0
  %b1 = extractvalue {i32, i32} %near, 1
  %far = call {i32, i32} @llvm.amdgcn.permlane32.swap(i32 %a1, i32 %b1, i1 false, i1 false)
  %a2 = extractvalue {i32, i32} %far, 0
  %b2 = extractvalue {i32, i32} %far, 1
  %low = insertelement <2 x i32> poison, i32 %a2, i32 0
  %both = insertelement <2 x i32> %low, i32 %b2, i32 1
  %pair = bitcast <2 x i32> %both to i64
  ret i64 %pair
}

; `byte` is a constant wherever this is inlined, so one conversion is left.
define i32 @mxfp4_widen(i32 %codes, float %scale, i32 %byte) alwaysinline {
  %p0 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %codes, float %scale, i32 0)
  %p1 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %codes, float %scale, i32 1)
  %p2 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %codes, float %scale, i32 2)
  %p3 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %codes, float %scale, i32 3)
  %odd = trunc i32 %byte to i1
  %upper = icmp ugt i32 %byte, 1
  %low = select i1 %odd, <2 x bfloat> %p1, <2 x bfloat> %p0
  %high = select i1 %odd, <2 x bfloat> %p3, <2 x bfloat> %p2
  %pair = select i1 %upper, <2 x bfloat> %high, <2 x bfloat> %low
  %word = bitcast <2 x bfloat> %pair to i32
  ret i32 %word
}

define i32 @mxfp4_to_fp4(i32 %a, i32 %b, i32 %c, i32 %d, float %scale) alwaysinline {
  %a2 = bitcast i32 %a to <2 x bfloat>
  %b2 = bitcast i32 %b to <2 x bfloat>
  %c2 = bitcast i32 %c to <2 x bfloat>
  %d2 = bitcast i32 %d to <2 x bfloat>
  %w0 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.bf16(i32 undef, <2 x bfloat> %a2, float %scale, i32 0)
  %w1 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.bf16(i32 %w0, <2 x bfloat> %b2, float %scale, i32 1)
  %w2 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.bf16(i32 %w1, <2 x bfloat> %c2, float %scale, i32 2)
  %w3 = call i32 @llvm.amdgcn.cvt.scalef32.pk.fp4.bf16(i32 %w2, <2 x bfloat> %d2, float %scale, i32 3)
  ret i32 %w3
}

define i32 @mxfp4_to_fp8(i32 %a, i32 %b, float %scale) alwaysinline {
  %a2 = bitcast i32 %a to <2 x bfloat>
  %b2 = bitcast i32 %b to <2 x bfloat>
  %low = call <2 x i16> @llvm.amdgcn.cvt.scalef32.pk.fp8.bf16(<2 x i16> undef, <2 x bfloat> %a2, float %scale, i1 false)
  %both = call <2 x i16> @llvm.amdgcn.cvt.scalef32.pk.fp8.bf16(<2 x i16> %low, <2 x bfloat> %b2, float %scale, i1 true)
  %word = bitcast <2 x i16> %both to i32
  ret i32 %word
}
