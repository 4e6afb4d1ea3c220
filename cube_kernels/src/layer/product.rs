//! Matrix products through cuBLASLt.

use crate::launch::{Binding, COUNTER, Card, DeviceTensor, Gemm, Launcher, Matrix, StreamWords};
use cubecl::{
    ir::{ElemType, FloatKind},
    prelude::*,
};

/// One product of two tensors. Each is a matrix whose columns are its last axis, and whose rows are all the others.
#[derive(Debug, Clone, Copy)]
pub struct LayerProduct {
    /// Whether the left operand is transposed, and whether the right one is.
    pub transposes: [bool; 2],
    /// Operands of f32 are not rounded to TF32.
    pub is_exact: bool,
    /// It is sent on to the device's thread at once.
    pub is_urgent: bool,
}

impl LayerProduct {
    /// `Ok(false)` if the device is not an NVIDIA GPU that this crate launches on. The error says why one that is cannot
    /// take products.
    pub fn is_available(client: &Client) -> Result<bool, String> {
        let card = Card::of(client).map_err(|error| error.to_string())?;
        card.map_or(Ok(false), |card| card.check_blas().map(|()| true).map_err(Into::into))
    }

    /// Whether a tensor can be an operand as it lies. A contiguous one can.
    pub fn takes(tensor: &DeviceTensor) -> bool {
        Matrix::of(tensor).is_some()
    }

    /// Queues the gradient of a bias, which is the sum of the rows of an `incoming` gradient that it [takes](Self::takes).
    pub fn sum_rows(client: &Client, incoming: &DeviceTensor) -> DeviceTensor {
        Launcher::for_values(client, incoming.dtype).sum_rows(incoming, incoming.dtype)
    }

    /// Queues it, plus a contiguous `bias` for each column. The result is contiguous and has `shape`.
    pub fn launch(
        self,
        client: &Client,
        operands: [&DeviceTensor; 2],
        bias: Option<&DeviceTensor>,
        shape: &[usize],
    ) -> DeviceTensor {
        static WORKSPACES: StreamWords = StreamWords::new();
        let launcher = Launcher::new(client, ElemType::Float(FloatKind::F32));
        let [left, right] = [0, 1].map(|side| {
            let matrix = Matrix::of(operands[side]).expect("the caller has checked it");
            if self.transposes[side] { matrix.transposed() } else { matrix }
        });
        let out = launcher.empty(shape, operands[0].dtype);
        let has_bias_row = bias.is_none_or(|bias| bias.len() == right.columns && bias.extent() == right.columns);
        assert!(left.columns == right.rows && out.len() == left.rows * right.columns && has_bias_row);
        // These are the sizes that NVIDIA recommends.
        let workspace_bytes = if matches!(launcher.hardware.capability, Some(90..120)) { 32 << 20 } else { 4 << 20 };
        let workspace = Binding::scratch(&WORKSPACES.get(&launcher, workspace_bytes / COUNTER.size()), COUNTER);
        let buffers = operands.map(Binding::read).into_iter().chain([Binding::write(&out), workspace]);
        let gemm = Gemm { left, right, dtype: out.dtype, is_exact: self.is_exact, workspace_bytes };
        launcher.multiply(gemm, buffers.chain(bias.map(Binding::read)));
        if self.is_urgent {
            launcher.hurry();
        }
        out
    }
}
