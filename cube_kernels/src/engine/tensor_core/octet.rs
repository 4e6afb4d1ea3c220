//! Tensors as the tensor-core kernels take them: rows of whole, aligned octets of channels.

use super::plan::Operands;
use crate::{
    geometry::Job,
    launch::{DeviceTensor, Launcher, Real, View, real},
    tile::{Format, OCTET},
};
use cubecl::prelude::*;

/// TMA and vector accesses move 16 bytes at a time.
const ALIGNMENT: usize = 16;

#[derive(CubeType, CubeLaunch)]
struct Args {
    source: View,
    target: View,
    heads: usize,
    rows: usize,
    octets: usize,
}

#[cube]
fn copy(args: &Args, #[comptime] _config: ()) {
    if ABSOLUTE_POS < args.octets {
        let per_row = args.target.channels / OCTET;
        let (line, first) = (ABSOLUTE_POS / per_row, ABSOLUTE_POS % per_row * OCTET);
        let matrix = line / args.rows;
        let (batch, head, row) =
            ((matrix / args.heads) as i32, (matrix % args.heads) as i32, (line % args.rows) as i32);
        let offset = args.source.offset(batch, head, row);
        let mut values = Sequence::<Real>::new();
        #[unroll]
        for i in 0..OCTET {
            let value = args.source.load(offset, min(first + i, args.source.channels - 1));
            values.push(select(first + i < args.source.channels, value, real(0.0)));
        }
        args.target.store_octet(true, args.target.address(batch, head, row, first as u32), &values);
    }
}

/// Whether each row is contiguous, and starts where TMA and vector accesses can.
pub fn has_aligned_rows(tensor: &DeviceTensor) -> bool {
    let aligned =
        |axis: usize| tensor.shape[axis] == 1 || (tensor.strides[axis] * tensor.dtype.size()) % ALIGNMENT == 0;
    tensor.strides[3] == 1 && tensor.handle.offset_start.unwrap_or(0) as usize % ALIGNMENT == 0 && (0..3).all(aligned)
}

/// `tensor` itself if it is made of aligned octets of `format`, and else a copy padded with zeros.
pub fn readable(launcher: &Launcher<'_>, tensor: &DeviceTensor, format: Format) -> DeviceTensor {
    if tensor.dtype == format.dtype() && tensor.shape[3] % OCTET == 0 && has_aligned_rows(tensor) {
        return tensor.clone();
    }
    copied(launcher, tensor, format)
}

/// A [`readable`] copy in its own format, with its axes in order.
pub fn contiguous(launcher: &Launcher<'_>, tensor: &DeviceTensor) -> DeviceTensor {
    copied(launcher, tensor, Format::of(tensor.dtype))
}

fn copied(launcher: &Launcher<'_>, tensor: &DeviceTensor, format: Format) -> DeviceTensor {
    let [batch, heads, rows, channels] = tensor.shape[..] else { unreachable!("an operand has four axes") };
    let shape = [batch, heads, rows, channels.next_multiple_of(OCTET)];
    let target = launcher.empty(&shape, format.dtype());
    launcher.address([&target]);
    let octets = target.len() / OCTET;
    let args = ArgsLaunch { source: View::read(tensor), target: View::write(&target), heads, rows, octets };
    launcher.launch::<Args, ()>(launcher.elementwise("attention_copy", octets), copy::expand, args, ());
    target
}

impl Operands {
    /// q, k and v, each [`readable`]. The codes of an FP8 cache come as bytes.
    pub fn readable(self, Job { launcher, problem, inputs, .. }: Job<'_>) -> [DeviceTensor; 3] {
        let [k, v] = [(&inputs.k, self.k), (&inputs.v, self.v)].map(|(x, of)| match problem.has_fp8_cache {
            true => x.viewed_as(Format::E4m3.dtype()),
            false => readable(launcher, x, of.format),
        });
        launcher.address([&k, &v]);
        [readable(launcher, &inputs.q, self.q.format), k, v]
    }
}
