//! A user's tensor of integers as a kernel argument.

use crate::{
    launch::{Binding, Buffer, DeviceTensor},
    rule::{Part, load_int},
};
use cubecl::prelude::*;

/// Integers of any type and strides, in one row or in several. It may be absent.
#[derive(CubeType, CubeLaunch)]
pub struct Indices {
    buffer: Buffer,
    row_stride: usize,
    stride: usize,
}

impl Indices {
    pub fn bind(tensor: Option<&DeviceTensor>) -> IndicesLaunch {
        match tensor {
            Some(tensor) => {
                let (row_stride, stride) = (tensor.strides[0], tensor.strides[tensor.shape.len() - 1]);
                IndicesLaunch { buffer: Binding::read(tensor), row_stride, stride }
            }
            None => IndicesLaunch::new(Binding::absent(), 0, 0),
        }
    }
}

#[cube]
impl Indices {
    pub fn is_bound(&self) -> comptime_type!(bool) {
        self.buffer.is_bound()
    }

    /// An element, saturated to `i32`.
    pub fn at(&self, row: i32, index: i32) -> i32 {
        let dtype = self.buffer.element();
        load_int(&self.buffer, row as usize * self.row_stride + index as usize * self.stride, dtype, Part::Int)
    }

    /// An element, clamped to `0..=most`.
    pub fn within(&self, row: i32, index: i32, most: i32) -> i32 {
        min(max(self.at(row, index), 0i32), most)
    }
}
