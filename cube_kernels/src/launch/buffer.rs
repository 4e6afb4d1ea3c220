//! Kernel arguments for device memory.
//!
//! CubeCL's own slices carry their element type in a generic, which cannot describe a rule's
//! varying list of captures. Here the type is part of the compilation key instead.

use super::{
    cuda::relayed,
    float::{self, Real},
    opaque_type::opaque_cube_type,
    ptx,
    target::is_for_nvrtc,
    tensor::DeviceTensor,
};
use cubecl::{
    intrinsic,
    ir::{ExpandValue, dialect::memory::IndexOp, pliron::value::Value, types::AtomicType},
    prelude::*,
    server::Handle,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Access {
    Read,
    Write,
    /// Writes all of it, and reads none.
    Replace,
    Atomic,
}

/// The host side of a [`Buffer`]. It may be absent, and the kernel is compiled accordingly.
#[derive(Clone)]
pub struct Binding(Option<(Handle, ElemType, Access)>);

impl Binding {
    fn new(tensor: &DeviceTensor, access: Access) -> Self {
        Self(Some((tensor.handle.clone(), tensor.dtype, access)))
    }

    pub fn read(tensor: &DeviceTensor) -> Self {
        Self::new(tensor, Access::Read)
    }

    pub fn write(tensor: &DeviceTensor) -> Self {
        Self::new(tensor, Access::Write)
    }

    /// As [`Self::write`], for a launch that makes the tensor whole again if an earlier one failed to write it.
    pub fn replace(tensor: &DeviceTensor) -> Self {
        Self::new(tensor, Access::Replace)
    }

    pub fn atomic(tensor: &DeviceTensor) -> Self {
        Self::new(tensor, Access::Atomic)
    }

    /// As [`Self::restored`], for memory whose contents do not outlast a launch, as a buffer of `dtype`.
    pub fn scratch(memory: &DeviceTensor, dtype: ElemType) -> Self {
        Self(Some((memory.handle.clone(), dtype, Access::Read)))
    }

    /// For counters that a launch leaves as it found them. It is said to only read them: if it
    /// failed, CubeCL would otherwise fail every later launch that has them.
    pub fn restored(counters: &DeviceTensor) -> Self {
        Self::read(counters)
    }

    /// For a buffer of `dtype` that this launch never touches. It `borrows` the memory and the access of
    /// another, because an allocation costs about as much host time as the launch. Only for kernels that run on
    /// CUDA alone: WebGPU refuses writable bindings that overlap.
    pub fn untouched(borrows: Self, dtype: ElemType) -> Self {
        Self(borrows.0.map(|(handle, _, access)| (handle, dtype, access)))
    }

    pub fn absent() -> Self {
        Self(None)
    }
}

/// Flat memory that converts on load and store. Indices are not checked.
pub struct Buffer;

#[derive(Clone, Copy)]
pub struct BufferExpand(Option<(Value, ElemType, Access)>);

opaque_cube_type!(Buffer, BufferExpand);

impl BufferExpand {
    fn bound(&self) -> (Value, ElemType, Access) {
        self.0.expect("a kernel touches only the buffers that are bound")
    }

    pub fn dtype(&self) -> ElemType {
        self.bound().1
    }

    pub fn access(&self) -> Access {
        self.bound().2
    }

    pub fn pointer(&self, scope: &Scope, index: NativeExpand<usize>) -> ExpandValue {
        let index = index.read_value(scope);
        let element = IndexOp::maybe_checked(scope.ctx_mut(), self.bound().0, index, false);
        scope.register_with_result(&element).into()
    }
}

impl LaunchArg for Buffer {
    type RuntimeArg = Binding;
    type CompilationArg = Option<(ElemType, Access)>;

    fn register(binding: Binding, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        let (handle, dtype, access) = binding.0?;
        // A failed launch marks what it should have written, and leaves its inputs readable.
        launcher.declare_io(match access {
            Access::Read => BufferIOAttr::ReadOnly,
            Access::Replace => BufferIOAttr::WriteOnly,
            Access::Write | Access::Atomic => BufferIOAttr::ReadWrite,
        });
        let len = handle.size_in_used() as usize / dtype.size();
        // SAFETY: the length is the handle's own.
        launcher.register_buffer(unsafe { BufferArg::from_raw_parts(relayed(handle), len) }, dtype.size());
        Some((dtype, access))
    }

    fn expand(arg: &Self::CompilationArg, builder: &mut KernelBuilder) -> BufferExpand {
        BufferExpand(arg.map(|(dtype, access)| {
            let plain = float::stored_as(&builder.scope, dtype).to_type(builder.ctx_mut());
            let element = match access {
                Access::Atomic => AtomicType::get(builder.ctx(), plain).into(),
                Access::Read | Access::Write | Access::Replace => plain,
            };
            (builder.buffer(element), dtype, access)
        }))
    }
}

#[cube]
impl Buffer {
    pub fn is_bound(&self) -> comptime_type!(bool) {
        intrinsic!(|_| self.0.is_some())
    }

    /// The same buffer, for a struct to hold.
    pub fn alias(&self) -> Buffer {
        intrinsic!(|_| *self)
    }

    pub fn element(&self) -> comptime_type!(ElemType) {
        intrinsic!(|_| self.dtype())
    }

    pub fn load<T: Scalar>(&self, index: usize) -> T {
        intrinsic!(|scope| {
            let stored = float::from_stored(scope, self.pointer(scope, index).read_value(scope), self.dtype());
            cast_value(scope, stored, T::__expand_as_type(scope)).into()
        })
    }

    pub fn store<T: Scalar>(&self, index: usize, value: T) {
        intrinsic!(|scope| {
            let value = float::to_stored(scope, value.read_value(scope), self.dtype());
            assign::expand_element(scope, value.into(), self.pointer(scope, index));
        })
    }

    /// Takes an element of a buffer of the same type, bit for bit.
    pub fn copy_from(&self, index: usize, source: &Buffer, source_index: usize) {
        intrinsic!(|scope| {
            let value = source.pointer(scope, source_index).read_value(scope);
            assign::expand_element(scope, value.into(), self.pointer(scope, index));
        })
    }

    /// Adds atomically to a buffer of `T`.
    pub fn add<T: Numeric>(&self, index: usize, value: T) {
        intrinsic!(|scope| {
            let element = self.pointer(scope, index);
            if is_for_nvrtc(scope) {
                ptx::add_to_global(scope, element.value(scope), self.dtype(), value.expand);
            } else {
                NativeExpand::<Atomic<T>>::from(element).__expand_fetch_add_method(scope, value);
            }
        })
    }
}

/// A tensor indexed by batch entry, head, row and channel.
#[derive(CubeType, CubeLaunch)]
pub struct View {
    pub buffer: Buffer,
    pub batch_stride: usize,
    pub head_stride: usize,
    pub row_stride: usize,
    pub channel_stride: usize,
    pub channels: usize,
}

impl View {
    /// A tensor of three axes is seen as having one channel.
    fn bind(buffer: Binding, tensor: &DeviceTensor) -> ViewLaunch {
        // An axis of one may have any stride, and even an address that is not read must be aligned.
        let stride =
            |axis: usize| if tensor.shape.get(axis).is_some_and(|&len| len > 1) { tensor.strides[axis] } else { 0 };
        let channels = tensor.shape.get(3).copied().unwrap_or(1);
        let [batch_stride, head_stride, row_stride, channel_stride] = [0, 1, 2, 3].map(stride);
        ViewLaunch { buffer, batch_stride, head_stride, row_stride, channel_stride, channels }
    }

    pub fn read(tensor: &DeviceTensor) -> ViewLaunch {
        Self::bind(Binding::read(tensor), tensor)
    }

    pub fn write(tensor: &DeviceTensor) -> ViewLaunch {
        Self::bind(Binding::write(tensor), tensor)
    }

    pub fn absent() -> ViewLaunch {
        ViewLaunch::new(Binding::absent(), 0, 0, 0, 0, 0)
    }
}

#[cube]
impl View {
    /// The same view, for a function to return.
    pub fn alias(&self) -> View {
        let (batch_stride, head_stride, row_stride) = (self.batch_stride, self.head_stride, self.row_stride);
        View {
            buffer: self.buffer.alias(),
            batch_stride,
            head_stride,
            row_stride,
            channel_stride: self.channel_stride,
            channels: self.channels,
        }
    }

    /// Where a row starts.
    pub fn offset(&self, batch: i32, head: i32, row: i32) -> usize {
        batch as usize * self.batch_stride + head as usize * self.head_stride + row as usize * self.row_stride
    }

    pub fn load(&self, offset: usize, channel: usize) -> Real {
        self.buffer.load::<Real>(offset + channel * self.channel_stride)
    }

    pub fn store(&self, offset: usize, channel: usize, value: Real) {
        self.buffer.store::<Real>(offset + channel * self.channel_stride, value)
    }
}
