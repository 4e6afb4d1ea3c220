//! Compiling and launching on NVIDIA GPUs, beside whichever compiler CubeCL uses for Burn's kernels.
//!
//! CubeCL picks one CUDA compiler for the whole process, and its default one has no inline PTX. So a kernel of this
//! crate is transpiled to CUDA C++ and compiled by NVRTC on a thread of its own, unless the
//! [disk cache](disk_cache) has it. The [relay](server) then launches it on CubeCL's stream, over CubeCL's buffers.

mod blas;
mod card;
mod compiled;
mod compiler;
mod disk_cache;
mod driver;
mod image;
mod library;
mod nvrtc;
mod server;
mod settings;

pub use card::Card;
pub use compiled::Compiled;
pub use server::relayed;
