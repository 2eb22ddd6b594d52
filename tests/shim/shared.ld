/* A __shared__ variable is a function's static in the namespace aatmatch, which is what this prefix means. */
SECTIONS {
  .shim_shared : {
    HIDDEN(shim_shared_begin = .);
    *(.bss._ZZN8aatmatch*)
    HIDDEN(shim_shared_end = .);
  }
} INSERT AFTER .bss;
