//! Getting tensors into kernels, and kernels onto a device. Nothing here knows of attention.

mod allocate;
mod buffer;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
mod cuda;
mod exact_sum;
mod float;
mod freshness;
mod gemm;
mod kernel;
mod launcher;
mod memo;
mod opaque_type;
mod probe;
mod ptx;
mod setup_error;
mod stream_words;
mod target;
mod tensor;

pub use buffer::{Access, Binding, Buffer, BufferExpand, View, ViewExpand, ViewLaunch};
pub use cuda::{Card, Compiled, relayed};
pub use float::{Arithmetic, Real, contracted, opaque, real, rounded};
pub use freshness::{Freshness, Version};
pub use gemm::{Gemm, Matrix};
pub use kernel::Manner;
pub use launcher::{Launcher, Spec};
pub use memo::{Built, Memo};
pub(crate) use opaque_type::opaque_cube_type;
pub use ptx::{Effect, after_wait, evaluate, run, shared_memory_clobbers};
pub use setup_error::SetupError;
pub use stream_words::{COUNTER, StreamWords};
pub use target::target_of;
pub use tensor::DeviceTensor;
