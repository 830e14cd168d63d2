"""Run-time kernels that several test files use."""

ADD_SIGNATURE = "const int* a, const int* b, int* sum, int n"
ADD_PTX = """
.version 7.0
.target sm_75
.address_size 64
// .entry commented_out()
.visible .entry add(.param .u64 a, .param .u64 b, .param .u64 sum, .param .u32 n) {
  .reg .pred %beyond;
  .reg .b32 %r<6>;
  .reg .b64 %p<4>;
  mov.u32 %r0, %ctaid.x;
  mov.u32 %r1, %ntid.x;
  mov.u32 %r2, %tid.x;
  mad.lo.u32 %r0, %r0, %r1, %r2;
  ld.param.u32 %r3, [n];
  setp.ge.u32 %beyond, %r0, %r3;
  @%beyond ret;
  ld.param.u64 %p0, [a];
  ld.param.u64 %p1, [b];
  ld.param.u64 %p2, [sum];
  mad.wide.u32 %p0, %r0, 4, %p0;
  mad.wide.u32 %p1, %r0, 4, %p1;
  mad.wide.u32 %p2, %r0, 4, %p2;
  ld.u32 %r4, [%p0];
  ld.u32 %r5, [%p1];
  add.u32 %r4, %r4, %r5;
  st.u32 [%p2], %r4;
  ret;
}
"""

AXPY = """
__global__ void axpy(const float* in, float a, const float* y, float* out, long n) {
  const long i = blockIdx.x * (long)blockDim.x + threadIdx.x;
  if (i < n) out[i] = a * in[i] + (y ? y[i] : 0);
}
"""
