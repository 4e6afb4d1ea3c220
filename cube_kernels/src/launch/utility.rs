//! Clearing tensors.

use super::{Binding, Buffer, DeviceTensor, Launcher, Spec};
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

impl Launcher<'_> {
    /// A launch of one unit for each of `len` independent pieces of work.
    pub fn elementwise(&self, name: &'static str, len: usize) -> Spec {
        let units = self.hardware.units_per_cube(256);
        Spec { name, units, cubes: len.div_ceil(units) }
    }

    /// Clears a tensor that has its memory to itself, gaps and all.
    pub fn zero(&self, tensor: &DeviceTensor) {
        let len = if tensor.len() == 0 { 0 } else { tensor.extent() };
        let args = FillLaunch::new(Binding::write(tensor), len);
        self.launch::<Fill, ()>(self.elementwise("attention_zero", len), fill_zeros::expand, args, ());
    }

    pub fn zeros(&self, shape: &[usize], dtype: ElemType) -> DeviceTensor {
        let tensor = DeviceTensor::empty(self, shape, dtype);
        self.zero(&tensor);
        tensor
    }
}
