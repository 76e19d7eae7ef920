"""Runs the assembly that Triton and clang emit for RDNA2, RDNA3 and RDNA4, as AMD's manuals describe it.

`assembly` parses the text. `scalar`, `vector`, `lanes`, `matrix` and `memory` each turn their kind of instruction
into a function of a `wave`. `machine` runs the waves of a launch, and counts what they issue.
`hip_runtime` takes launches as HIP does.

An unknown opcode or modifier is an error, as is any access out of bounds. Registers and shared memory start as NaN.
Time does not exist here, so wait counts and hazards go unchecked, and results are rounded once, from float64.
Denormals are kept, whatever mode a kernel sets.
"""
