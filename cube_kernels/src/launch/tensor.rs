//! A tensor on a device, as the host sees it.

use super::Launcher;
use cubecl::{ir::ElemType, server::Handle};
use std::cmp::Reverse;

/// A strided view of device memory. Strides count elements.
#[derive(Debug, Clone)]
pub struct DeviceTensor {
    /// The memory, starting at the first element.
    pub handle: Handle,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// The step along each axis.
    pub strides: Vec<usize>,
    /// The element type.
    pub dtype: ElemType,
}

impl DeviceTensor {
    /// Uninitialized and contiguous.
    pub(crate) fn empty(launcher: &Launcher<'_>, shape: &[usize], dtype: ElemType) -> Self {
        Self::empty_in_order(launcher, shape, dtype, (0..shape.len()).collect(), 1)
    }

    /// Uninitialized, its axes in the memory order of `self`, the last innermost. The only gaps pad
    /// each row to a multiple of `row_multiple` elements.
    pub(crate) fn empty_like(&self, launcher: &Launcher<'_>, shape: &[usize], row_multiple: usize) -> Self {
        let last = shape.len() - 1;
        let mut order: Vec<usize> = (0..last).collect();
        // A broadcast view has no order to pass on.
        if (0..last).all(|axis| self.strides[axis] > 0 || self.shape[axis] == 1) {
            order.sort_by_key(|&axis| (Reverse(self.strides[axis]), self.shape[axis] == 1));
        }
        order.push(last);
        Self::empty_in_order(launcher, shape, self.dtype, order, row_multiple)
    }

    fn empty_in_order(
        launcher: &Launcher<'_>,
        shape: &[usize],
        dtype: ElemType,
        order: Vec<usize>,
        row_multiple: usize,
    ) -> Self {
        let mut padded = shape.to_vec();
        if let Some(row) = padded.last_mut() {
            *row = row.next_multiple_of(row_multiple);
        }
        let mut strides = vec![0; shape.len()];
        let mut step = 1;
        for axis in order.into_iter().rev() {
            strides[axis] = step;
            step *= padded[axis].max(1);
        }
        let bytes = padded.iter().product::<usize>() * dtype.size();
        Self { handle: launcher.allocate(bytes), shape: shape.to_vec(), strides, dtype }
    }

    /// The number of elements.
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// One more than the largest offset of an element.
    pub(crate) fn extent(&self) -> usize {
        let axes = self.shape.iter().zip(&self.strides);
        1 + axes.map(|(size, stride)| size.saturating_sub(1) * stride).sum::<usize>()
    }
}
