//! Filling and copying.

use super::{Binding, Buffer, DeviceTensor, Launcher, Real, Spec, View};
use cubecl::prelude::*;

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

#[derive(CubeType, CubeLaunch)]
struct Gather {
    source: View,
    target: Buffer,
    heads: usize,
    rows: usize,
    len: usize,
}

#[cube]
fn gather(args: &Gather, #[comptime] _config: ()) {
    if ABSOLUTE_POS < args.len {
        let row = ABSOLUTE_POS / args.source.channels;
        let head = row / args.rows;
        let offset =
            args.source.offset((head / args.heads) as i32, (head % args.heads) as i32, (row % args.rows) as i32);
        args.target.store::<Real>(ABSOLUTE_POS, args.source.load(offset, ABSOLUTE_POS % args.source.channels));
    }
}

impl Launcher<'_> {
    /// A launch of one unit for each of `len` independent pieces of work.
    pub fn elementwise(&self, name: &'static str, len: usize) -> Spec {
        let units = self.hardware.units_per_cube(256);
        Spec { name, units, cubes: len.div_ceil(units) }
    }

    /// Clears a tensor that has no gaps.
    pub fn zero(&self, tensor: &DeviceTensor) {
        let args = FillLaunch::new(Binding::write(tensor), tensor.len());
        self.launch::<Fill, ()>(self.elementwise("attention_zero", tensor.len()), fill_zeros::expand, args, ());
    }

    pub fn zeros(&self, shape: &[usize], dtype: ElemType) -> DeviceTensor {
        let tensor = DeviceTensor::empty(self.client, shape, dtype);
        self.zero(&tensor);
        tensor
    }

    /// A contiguous copy of a float tensor of four axes.
    pub fn contiguous(&self, source: &DeviceTensor) -> DeviceTensor {
        let target = DeviceTensor::empty(self.client, &source.shape, source.dtype);
        let args = GatherLaunch::new(
            View::read(source),
            Binding::write(&target),
            source.shape[1],
            source.shape[2],
            source.len(),
        );
        self.launch::<Gather, ()>(self.elementwise("attention_copy", source.len()), gather::expand, args, ());
        target
    }
}
