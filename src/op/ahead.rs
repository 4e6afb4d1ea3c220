//! What is done for a call on the caller's thread, before anything is queued.

use super::cube::element;
use crate::{AttentionError, axes::batch_dims, check::Checked, placement::Placement, plan::client};
use burn::{
    backend::TensorMetadata,
    tensor::{DType, Device, Shape, Tensor},
};
use burn_flash_attention_kernels::{
    Call, Compiling, Inputs, Outline, compile_ahead,
    plan::{Hardware, Needs},
};
use cubecl::prelude::Client;

/// What is known of a call's tensors without touching them.
pub(crate) struct Outlines {
    client: Client,
    inputs: Inputs<Outline>,
    /// If there will be a backward pass, the captures whose gradients it gives.
    learned: Option<Vec<usize>>,
}

fn outline(shape: Shape, dtype: DType) -> Outline {
    Outline { shape, dtype: element(dtype) }
}

impl Outlines {
    /// `device` is CubeCL's. `shares` is as in [`Placement::inputs`].
    pub fn new<const Q: usize, const K: usize>(
        checked: &Checked,
        placement: &Placement,
        shares: bool,
        (q, [k, v]): (&Tensor<Q>, [&Tensor<K>; 2]),
        device: &Device,
    ) -> Self {
        let captures =
            checked.program.captures.iter().map(|capture| outline(capture.tensor.shape(), capture.tensor.dtype()));
        let operands = [(batch_dims(q), q.dtype()), (batch_dims(k), k.dtype()), (batch_dims(v), v.dtype())];
        let operands = operands.map(|(dims, dtype)| outline(dims.into(), dtype));
        let inputs =
            placement.inputs(shares, operands, captures.collect(), |tensor| outline(tensor.shape(), tensor.dtype()));
        Self {
            client: client(device).expect("a fused plan is for CubeCL"),
            inputs,
            learned: checked.problem.has_backward.then(|| checked.program.learned().collect()),
        }
    }

    /// Makes sure that the device has what the kernels will need.
    pub fn check(&self, Checked { problem, program, .. }: &Checked, hardware: &Hardware) -> Result<(), AttentionError> {
        let (needs, device) = (
            Needs { problem, rule: &program.rule, inputs: &self.inputs, learned: self.learned.as_deref() },
            self.client.properties(),
        );
        needs.check(device, hardware).map_err(|lack| AttentionError::DeviceLacks {
            device: device.identity.name.clone(),
            what: lack.to_string(),
        })
    }

    /// Starts to compile the kernels of the forward and of the backward pass.
    pub(super) fn compile(&self, call: &Call) -> [Compiling; 2] {
        compile_ahead(&self.client, call, &self.inputs, self.learned.as_deref())
    }
}
