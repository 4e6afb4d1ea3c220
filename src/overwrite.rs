//! Writing into a tensor's own memory.

use crate::{AttentionError, check::check_devices, plan::hardware};
use burn::tensor::{DType, Tensor, kind::Basic};

/// Copies `values` into the memory of `target`, where every clone and view of it sees them. This is
/// how the inputs of a captured graph are changed between replays: Burn's own `slice_assign` copies a
/// tensor that is shared, and the graph would go on reading the old one.
///
/// The two need the same shape, type and CubeCL device. The copy is queued behind this thread's earlier
/// work; call `Device::sync` on either side of it if another thread uses the tensor. The tile tables and
/// schedules that were built from its memory are built anew afterwards. Do not overwrite a tensor between a forward
/// pass and its backward pass, which would see the new values.
///
/// ```
/// # use burn::tensor::{Device, Int, Tensor};
/// # use burn_flash_attention::{AttentionError, Packing, overwrite};
/// fn next_batch(offsets: &Tensor<1, Int>, device: &Device) -> Result<(), AttentionError> {
///     overwrite(offsets, Tensor::from_data([0, 7, 16], device))
/// }
/// # #[cfg(feature = "cpu")] {
/// # let device = Device::cpu();
/// # let offsets = Tensor::<1, Int>::from_data([0, 5, 13], &device);
/// # next_batch(&offsets, &device)?;
/// # assert_eq!(offsets.into_data().iter::<i32>().collect::<Vec<_>>(), [0, 7, 16]);
/// # }
/// # Ok::<(), AttentionError>(())
/// ```
pub fn overwrite<const D: usize, K: Basic>(target: &Tensor<D, K>, values: Tensor<D, K>) -> Result<(), AttentionError> {
    let refuse = |reason: String| Err(AttentionError::CannotOverwrite { reason });
    let device = target.device();
    check_devices(&device, [("the tensor of new values", values.device().without_autodiff())].into_iter())?;
    if matches!(target.dtype(), DType::QFloat(_)) {
        return Err(AttentionError::Quantized { tensor: "the tensor to overwrite" });
    }
    let [old, new] = [target, &values].map(|tensor| (tensor.dtype(), tensor.dims()));
    if old != new {
        return refuse(format!(
            "it is {:?} {:?} and the new values are {:?} {:?}; make them agree",
            old.0, old.1, new.0, new.1
        ));
    }
    match hardware(&device)? {
        #[cfg(feature = "cubecl")]
        Some(_) if old.1.contains(&0) => Ok(()),
        #[cfg(feature = "cubecl")]
        Some(_) => crate::op::overwrite(target.clone().into_dispatch(), values.into_dispatch())
            .or_else(|refusal| refuse(refusal.to_string())),
        _ => refuse("only a CubeCL device shares memory among clones; use the new tensor in its place".into()),
    }
}
