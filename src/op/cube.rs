//! The CubeCL side: hands Burn's tensors to the kernels.

use super::FusedAttention;
use burn::{
    backend::{TensorMetadata, cubecl::dtype_to_storage_type},
    tensor::DType,
};
use burn_cubecl::{CubeBackend, kernel::untile, tensor::CubeTensor};
use burn_flash_attention_kernels::{self as kernels, Call, DeviceTensor, Gradients, Incoming, Inputs, Outputs};
use cubecl::zspace::metadata::Metadata;
use std::sync::Arc;

use crate::check::real_dtype;

fn lower(tensor: CubeTensor) -> DeviceTensor {
    let tensor = untile(tensor);
    let dtype = if tensor.dtype == DType::Flex32 { DType::F32 } else { tensor.dtype };
    DeviceTensor {
        shape: tensor.shape().to_vec(),
        strides: tensor.meta.strides().to_vec(),
        dtype: dtype_to_storage_type(dtype),
        handle: tensor.handle,
    }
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
        let Outputs { out, lse, normalizer } = kernels::forward(&q.client, call, &inputs.map(lower));
        let real = real_dtype(q.dtype);
        Outputs { out: raise(out, q.dtype, &q), lse: raise(lse, real, &q), normalizer: raise(normalizer, real, &q) }
    }

    fn attend_backward(
        call: &Arc<Call>,
        inputs: Inputs<CubeTensor>,
        saved: Outputs<CubeTensor>,
        incoming: Incoming<CubeTensor>,
        learned: &[usize],
    ) -> Gradients<CubeTensor> {
        let first = inputs.q.clone();
        let Gradients { q, k, v, captures } = kernels::backward(
            &first.client,
            call,
            &inputs.map(lower),
            &saved.map(lower),
            &incoming.map(lower),
            learned,
        );
        let [q, k, v] = [q, k, v].map(|gradient| raise(gradient, first.dtype, &first));
        Gradients {
            q,
            k,
            v,
            captures: captures.into_iter().map(|gradient| raise(gradient, real_dtype(first.dtype), &first)).collect(),
        }
    }
}
