//! Getting tensors into kernels, and kernels onto a device.

mod buffer;
mod counters;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
mod cuda;
mod exact_sum;
mod float;
mod kernel;
mod launcher;
mod memo;
pub(crate) mod ptx;
mod target;
mod tensor;
mod utility;

pub(crate) use buffer::{Access, Binding, Buffer, BufferExpand, View, ViewExpand};
pub(crate) use counters::{COUNTER, Counters};
pub(crate) use cuda::{Card, Compiled, relayed};
pub(crate) use float::{Arithmetic, Real, contracted, opaque, real, rounded};
pub(crate) use kernel::target_of;
pub(crate) use launcher::{Launcher, Spec};
pub(crate) use memo::{Built, Memo};
use target::Target;
pub use tensor::DeviceTensor;

/// Makes a hand-written `$expand` the compile-time side of the kernel type `$name`.
macro_rules! opaque_cube_type {
    ($name:ident, $expand:ident) => {
        impl CubeType for $name {
            type ExpandType = $expand;
        }
        impl IntoExpand for $expand {
            type Expand = Self;
            fn into_expand(self, _: &Scope) -> Self {
                self
            }
        }
        impl ExpandTypeClone for $expand {
            fn clone_unchecked(&self) -> Self {
                self.clone()
            }
        }
        impl IntoMut for $expand {
            fn into_mut(self, _: &Scope) -> Self {
                self
            }
        }
        impl CubeDebug for $expand {}
        impl AsRefExpand for $expand {
            fn __expand_ref_method(&self, _: &Scope) -> &Self {
                self
            }
        }
        impl AsMutExpand for $expand {
            fn __expand_ref_mut_method(&mut self, _: &Scope) -> &mut Self {
                self
            }
        }
    };
}
pub(crate) use opaque_cube_type;
