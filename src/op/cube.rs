//! The CubeCL side: hands Burn's tensors to the kernels.

use super::{FusedAttention, custom::Operation};
use burn::{
    backend::{TensorMetadata, cubecl::dtype_to_storage_type},
    tensor::DType,
};
use burn_cubecl::{
    CubeBackend,
    kernel::{into_contiguous, untile},
    tensor::CubeTensor,
};
use burn_flash_attention_kernels::{
    self as kernels, Call, DeviceTensor, Gradients, Incoming, Inputs, Outputs, Refusal,
};
use cubecl::{ir::ElemType, zspace::metadata::Metadata};
use std::sync::Arc;

use crate::check::real_dtype;

/// The type that the kernels see.
pub(super) fn element(dtype: DType) -> ElemType {
    dtype_to_storage_type(if dtype == DType::Flex32 { DType::F32 } else { dtype })
}

pub(super) fn lower(tensor: CubeTensor) -> DeviceTensor {
    let tensor = untile(tensor);
    DeviceTensor {
        shape: tensor.shape().to_vec(),
        strides: tensor.meta.strides().to_vec(),
        dtype: element(tensor.dtype),
        handle: tensor.handle,
    }
}

/// The tensor itself if it `fits`, and else a contiguous copy.
pub(super) fn laid_out(tensor: CubeTensor, fits: fn(&DeviceTensor) -> bool) -> DeviceTensor {
    Some(lower(tensor.clone())).filter(fits).unwrap_or_else(|| lower(into_contiguous(tensor)))
}

/// A pack as a batch of one, or a batch as it is.
pub(super) fn as_batch(mut tensor: DeviceTensor) -> DeviceTensor {
    if let ([tokens, heads, size], [by_token, by_head, by_channel]) = (&tensor.shape[..], &tensor.strides[..]) {
        (tensor.shape, tensor.strides) = (vec![1, *heads, *tokens, *size], vec![0, *by_head, *by_token, *by_channel]);
    }
    tensor
}

fn lower_inputs(inputs: Inputs<CubeTensor>) -> Inputs<DeviceTensor> {
    let inputs = inputs.map(lower);
    Inputs { q: as_batch(inputs.q), k: as_batch(inputs.k), v: as_batch(inputs.v), ..inputs }
}

/// A batch of one as a pack, if that is the `rank` wanted, or any tensor as it is.
fn with_rank(mut tensor: DeviceTensor, rank: usize) -> DeviceTensor {
    if (tensor.shape.len(), rank) == (4, 3) {
        [&mut tensor.shape, &mut tensor.strides].into_iter().for_each(|axes| *axes = vec![axes[2], axes[1], axes[3]]);
    }
    tensor
}

/// A batch as Burn's, with the type and the axes of `like`.
fn raise_like(batch: DeviceTensor, like: &CubeTensor) -> CubeTensor {
    raise(with_rank(batch, like.shape().num_dims()), like.dtype, like)
}

/// `tensor` as Burn's, on the device of `beside`.
fn raise(tensor: DeviceTensor, dtype: DType, beside: &CubeTensor) -> CubeTensor {
    CubeTensor::new(
        beside.client.clone(),
        tensor.handle,
        Metadata::new(tensor.shape, tensor.strides),
        beside.device.clone(),
        dtype,
    )
}

impl FusedAttention for CubeBackend {
    fn attend(call: &Arc<Call>, inputs: Inputs<CubeTensor>) -> Outputs<CubeTensor> {
        let q = inputs.q.clone();
        let Outputs { out, lse, normalizer } = kernels::forward(&q.client, call, &lower_inputs(inputs));
        let real = real_dtype(q.dtype);
        Outputs { out: raise_like(out, &q), lse: raise(lse, real, &q), normalizer: raise(normalizer, real, &q) }
    }

    fn attend_for_output(call: &Arc<Call>, inputs: Inputs<CubeTensor>) -> CubeTensor {
        let q = inputs.q.clone();
        raise_like(kernels::forward_for_output(&q.client, call, &lower_inputs(inputs)), &q)
    }

    fn attend_backward(
        call: &Arc<Call>,
        inputs: Inputs<CubeTensor>,
        saved: Outputs<CubeTensor>,
        incoming: Incoming<CubeTensor>,
        learned: &[usize],
    ) -> Gradients<CubeTensor> {
        let first = inputs.q.clone();
        let (mut saved, mut incoming) = (saved.map(lower), incoming.map(lower));
        (saved.out, incoming.out) = (as_batch(saved.out), as_batch(incoming.out));
        let Gradients { q, k, v, captures } =
            kernels::backward(&first.client, call, &lower_inputs(inputs), &saved, &incoming, learned);
        let [q, k, v] = [q, k, v].map(|gradient| raise_like(gradient, &first));
        Gradients {
            q,
            k,
            v,
            captures: captures.into_iter().map(|gradient| raise(gradient, real_dtype(first.dtype), &first)).collect(),
        }
    }

    fn custom(operation: &Arc<Operation>, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let first = inputs[0].clone();
        let results = (operation.launch)(&first.client, inputs).into_iter().zip(&operation.outputs);
        results.map(|(result, (shape, dtype))| raise(with_rank(result, shape.num_dims()), *dtype, &first)).collect()
    }

    fn overwrite(target: CubeTensor, source: CubeTensor) -> Result<(), Refusal> {
        let (client, memory) = (target.client.clone(), target.meta.clone());
        let target = untile(target);
        if target.meta != memory {
            return Err(Refusal::Tiled);
        }
        kernels::overwrite(&client, &lower(target), &lower(source))
    }
}
