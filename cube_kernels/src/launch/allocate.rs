//! Making tensors, and clearing them.

use super::{
    buffer::{Binding, Buffer},
    launcher::Launcher,
    tensor::DeviceTensor,
};
use cubecl::prelude::*;
use std::cmp::Reverse;

#[derive(CubeType, CubeLaunch)]
struct Fill {
    target: Buffer,
    len: usize,
}

#[cube]
fn fill_zeros(args: &Fill, #[comptime] _config: ()) {
    if ABSOLUTE_POS < args.len {
        args.target.store::<u32>(ABSOLUTE_POS, 0u32);
    }
}

impl Launcher<'_> {
    /// Uninitialized and contiguous.
    pub fn empty(&self, shape: &[usize], dtype: ElemType) -> DeviceTensor {
        self.empty_padded(shape, dtype, 1)
    }

    /// The same, but for gaps that pad each row to a multiple of `row_multiple` elements.
    pub fn empty_padded(&self, shape: &[usize], dtype: ElemType, row_multiple: usize) -> DeviceTensor {
        self.empty_in_order(shape, dtype, (0..shape.len()).collect(), row_multiple)
    }

    /// Uninitialized, with the type of `like` and its axes in the same memory order, but the last innermost. The only
    /// gaps pad each row to a multiple of `row_multiple` elements.
    pub fn empty_like(&self, like: &DeviceTensor, shape: &[usize], row_multiple: usize) -> DeviceTensor {
        let last = shape.len() - 1;
        let mut order: Vec<usize> = (0..last).collect();
        // A broadcast view has no order to pass on.
        if (0..last).all(|axis| like.strides[axis] > 0 || like.shape[axis] == 1) {
            order.sort_by_key(|&axis| (Reverse(like.strides[axis]), like.shape[axis] == 1));
        }
        order.push(last);
        self.empty_in_order(shape, like.dtype, order, row_multiple)
    }

    fn empty_in_order(&self, shape: &[usize], dtype: ElemType, order: Vec<usize>, row_multiple: usize) -> DeviceTensor {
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
        DeviceTensor { handle: self.allocate(bytes), shape: shape.to_vec(), strides, dtype }
    }

    /// Clears a tensor that has its memory to itself, gaps and all.
    pub fn zero(&self, tensor: &DeviceTensor) {
        let len = if tensor.len() == 0 { 0 } else { tensor.extent() };
        let args = FillLaunch { target: Binding::write(tensor), len };
        self.launch::<Fill, ()>(self.elementwise("attention_zero", len), fill_zeros::expand, args, ());
    }

    pub fn zeros(&self, shape: &[usize], dtype: ElemType) -> DeviceTensor {
        let tensor = self.empty(shape, dtype);
        self.zero(&tensor);
        tensor
    }
}
