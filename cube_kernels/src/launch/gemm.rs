//! A matrix product, as a library takes it.

use super::tensor::DeviceTensor;
use cubecl::ir::ElemType;

/// A matrix in which either the rows or the columns are contiguous.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub is_row_major: bool,
    /// From one row to the next, or from one column.
    pub pitch: usize,
}

impl Matrix {
    /// A tensor whose last axis has the columns, if its strides are those of such a matrix.
    pub fn of(tensor: &DeviceTensor) -> Option<Self> {
        let (&columns, outer) = tensor.shape.split_last()?;
        let axes: Vec<_> = outer.iter().zip(&tensor.strides).filter(|&(&size, _)| size > 1).collect();
        let is_even = axes.windows(2).all(|pair| *pair[0].1 == pair[1].0 * pair[1].1);
        let (rows, down) = (outer.iter().product(), axes.last().map_or(columns, |&(_, &stride)| stride));
        let across = if columns == 1 { 1 } else { tensor.strides[outer.len()] };
        match (down, across) {
            (pitch, 1) if is_even && pitch >= columns => Some(Self { rows, columns, is_row_major: true, pitch }),
            (1, pitch) if is_even && pitch >= rows => Some(Self { rows, columns, is_row_major: false, pitch }),
            _ => None,
        }
    }

    /// The tensor that it describes, as the only head of a batch of one.
    pub fn as_batch(self, tensor: &DeviceTensor) -> DeviceTensor {
        let strides = if self.is_row_major { vec![0, 0, self.pitch, 1] } else { vec![0, 0, 1, self.pitch] };
        DeviceTensor { shape: vec![1, 1, self.rows, self.columns], strides, ..tensor.clone() }
    }

    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, is_row_major: !self.is_row_major, ..self }
    }
}

/// `left x right`, and perhaps a bias for each column, into a contiguous matrix. Sums are kept in f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Gemm {
    pub left: Matrix,
    pub right: Matrix,
    /// Of all the tensors: f32, bf16 or f16.
    pub dtype: ElemType,
    /// Operands of f32 are not rounded to TF32.
    pub is_exact: bool,
    pub workspace_bytes: usize,
}
