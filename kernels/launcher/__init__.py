"""What is behind `launch.on_device`. It needs no C compiler, and never touches Triton's driver.

`request` describes a launch as JSON. `compiler` sends that to a child process, where `child` has Triton make a
`binary`, by a `cross_compile` for the GPU. `device` loads the binary through the GPU's own runtime, and starts it.
"""
