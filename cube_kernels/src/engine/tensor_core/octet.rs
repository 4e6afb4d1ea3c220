//! Tensors as the tensor-core kernels take them: rows of whole, aligned octets of channels.

use super::plan::Operands;
use crate::{
    geometry::Job,
    launch::{DeviceTensor, Launcher, Real, View, ViewExpand, real},
    tile::{Format, Registers, ptx},
};
use cubecl::prelude::*;

/// Tensors are read and written in runs of this many channels.
pub const OCTET: usize = 8;
/// TMA and vector accesses move 16 bytes at a time.
const ALIGNMENT: usize = 16;

#[cube]
impl View {
    /// How its values are packed into words: not at all for f32.
    pub fn packing(&self) -> comptime_type!(Option<Format>) {
        let dtype = self.buffer.element();
        comptime!((dtype.size() == 2).then(|| Format::of(dtype)))
    }

    /// The bytes of one value.
    pub fn size(&self) -> comptime_type!(usize) {
        let dtype = self.buffer.element();
        comptime!(dtype.size())
    }

    pub fn address(&self, batch: i32, head: i32, row: i32, channel: u32) -> u64 {
        let size = self.size();
        ptx::address_of(&self.buffer) + (self.offset(batch, head, row) as u64 + channel as u64) * comptime!(size as u64)
    }

    /// Whether the octet that starts at `channel` is a part of the rows.
    pub fn has(&self, channel: u32) -> bool {
        channel < self.channels as u32
    }

    /// Starts to load the octet at `address`, or zeros if it is not `inside`.
    pub fn load_octet(&self, inside: bool, address: u64, #[comptime] into: Registers) {
        ptx::clear(into);
        #[unroll]
        for quad in 0..comptime!(into.len / 4) {
            ptx::load_quad_if(inside, comptime!(into.chunk(quad, 4)), address + comptime!(quad as u64 * 16));
        }
    }

    /// Value `i` of a loaded octet.
    pub fn value(&self, #[comptime] octet: Registers, #[comptime] i: usize) -> Real {
        let packing = self.packing();
        if comptime!(packing.is_some()) {
            ptx::unpack(ptx::get::<u32>(octet, comptime!(i / 2)), comptime!(i % 2), comptime!(packing.unwrap()))
        } else {
            ptx::get::<Real>(octet, i)
        }
    }

    pub fn store_octet(&self, inside: bool, address: u64, values: &Sequence<Real>) {
        let (packing, size) = (self.packing(), self.size());
        let mut words = Sequence::<u32>::new();
        #[unroll]
        for i in 0..comptime!(OCTET * size / 4) {
            words.push(if comptime!(packing.is_some()) {
                ptx::pack(values[comptime!(2 * i)], values[comptime!(2 * i + 1)], comptime!(packing.unwrap()))
            } else {
                u32::reinterpret(f32::cast_from(values[i]))
            });
        }
        #[unroll]
        for quad in 0..comptime!(size / 2) {
            let i = comptime!(4 * quad);
            let (a, b, c, d) = (words[i], words[comptime!(i + 1)], words[comptime!(i + 2)], words[comptime!(i + 3)]);
            ptx::store_quad_if(inside, address + comptime!(quad as u64 * 16), a, b, c, d);
        }
    }
}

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

/// `tensor` itself if it is made of aligned octets of `format`, and else a copy padded with zeros.
pub fn readable(launcher: &Launcher<'_>, tensor: &DeviceTensor, format: Format) -> DeviceTensor {
    let channels = tensor.shape[3];
    let aligned = |axis: usize| tensor.shape[axis] == 1 || (tensor.strides[axis] * format.size()) % ALIGNMENT == 0;
    let is_aligned = tensor.handle.offset_start.unwrap_or(0) as usize % ALIGNMENT == 0 && (0..3).all(aligned);
    if tensor.dtype == format.dtype() && tensor.strides[3] == 1 && channels % OCTET == 0 && is_aligned {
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
