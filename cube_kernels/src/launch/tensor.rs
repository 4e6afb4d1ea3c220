//! A tensor on a device, as the host sees it.

use cubecl::{ir::ElemType, server::Handle};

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
    /// The number of elements.
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether each of its rows is the start of the same row of `other`.
    pub(crate) fn is_start_of_rows(&self, other: &Self) -> bool {
        let start = |tensor: &Self| (tensor.handle.memory.descriptor().id, tensor.handle.offset_start.unwrap_or(0));
        start(self) == start(other) && self.strides == other.strides && self.shape.last() <= other.shape.last()
    }

    /// The same memory, whose rows are contiguous, in elements of `dtype`.
    pub(crate) fn viewed_as(&self, dtype: ElemType) -> Self {
        let (mut viewed, last) = (Self { dtype, ..self.clone() }, self.shape.len() - 1);
        for count in viewed.strides[..last].iter_mut().chain([&mut viewed.shape[last]]) {
            *count = *count * self.dtype.size() / dtype.size();
        }
        viewed
    }

    /// One more than the largest offset of an element.
    pub(crate) fn extent(&self) -> usize {
        let axes = self.shape.iter().zip(&self.strides);
        1 + axes.map(|(size, stride)| size.saturating_sub(1) * stride).sum::<usize>()
    }
}
