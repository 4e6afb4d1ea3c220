//! Why an engine cannot take a problem.

/// Why an engine cannot take a problem.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    /// The device is of another kind.
    #[error("the device is not an NVIDIA GPU of compute capability {0}")]
    Device(&'static str),
    /// Volta's and Turing's tensor cores lack the instructions of the engines.
    #[error("the card's tensor cores predate compute capability 8.0")]
    OldTensorCores,
    /// CubeCL's default compiler has no inline PTX.
    #[error("it needs this crate's `cuda` feature")]
    NoInlinePtx,
    /// The compiler lacks an instruction.
    #[error("it needs NVRTC from CUDA 12.1 or later")]
    OldCompiler,
    /// It would run, but more slowly than the next engine.
    #[error("it is slow without the `cuda` feature")]
    NoCudaFeature,
    /// Tensor cores round their operands.
    #[error("tensor cores have no exact {0}")]
    Exact(String),
    /// Hopper's instructions cannot transpose TF32.
    #[error("it takes f32 only with a `precision` of bf16 or f16")]
    Tf32,
    /// Operands of 16 bits would cost a copy of the whole cache.
    #[error("it does not read a cache of f32")]
    F32Cache,
    /// The others have no products of eight bits.
    #[error("only the Hopper engine has it")]
    Fp8Engine,
    /// Its steps are longer than a page.
    #[error("with a cache's window, it is batch-invariant only up to head size 256")]
    InvariantWindow,
    /// A tensor map cannot describe an empty k, and there is nothing to multiply.
    #[error("there are no keys")]
    NoKeys,
    /// A head size has no kernels.
    #[error("it takes head sizes up to {limit}, not {size}")]
    HeadSize {
        /// The larger of the call's two.
        size: usize,
        /// The engine's largest.
        limit: usize,
    },
    /// A cube cannot have enough shared memory.
    #[error("it needs {needed} bytes of shared memory and is offered {offered}")]
    SharedMemory {
        /// By the smallest tiles of one kernel.
        needed: usize,
        /// To one cube.
        offered: usize,
    },
}
