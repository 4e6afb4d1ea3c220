//! What can keep kernels from being compiled at all.

/// What a machine lacks, or what its environment gets wrong. Each message names the remedy.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)] // each message says what its fields are
pub enum SetupError {
    #[error(
        "no usable NVRTC was found{rejected}; install the CUDA {major} toolkit and set CUDA_PATH to its folder, or \
         put the folder of libnvrtc on the loader's path"
    )]
    Nvrtc { rejected: String, major: u32 },
    #[error("the NVIDIA driver is from CUDA {major}.{minor}; update it to one from CUDA 12 or later")]
    OldDriver { major: u32, minor: u32 },
    #[error("the NVIDIA driver answers {0}; see whether `nvidia-smi` lists the card")]
    Driver(String),
    #[error("{name} is `{value}`; set it to {expected}")]
    Variable { name: &'static str, value: String, expected: &'static str },
}
