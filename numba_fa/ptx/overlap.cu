// One PTX instruction per function. overlap.py binds them and says what each does.

#define INSTRUCTION extern "C" __device__

INSTRUCTION int let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  return 0;
}

INSTRUCTION int wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  return 0;
}
