//! Sums of f32 that are the same in any order, because they never round.
//!
//! A sum is a fixed-point number that spans the whole range of f32. It is cut into limbs of 32 bits,
//! each in a 64-bit word of its own, so that 2^31 terms can be added before a carry is due.

use super::{
    buffer::{Binding, Buffer, BufferExpand},
    float::Real,
    launcher::Launcher,
    tensor::DeviceTensor,
};
use cubecl::{ir::UIntKind, prelude::*};

const LIMBS: usize = 9;
/// The last word counts the terms that are not finite.
const WORDS: usize = LIMBS + 1;
const WORD: ElemType = ElemType::UInt(UIntKind::U64);

#[cube]
fn add_exactly(sums: &Buffer, index: usize, value: f32) {
    let bits = u32::reinterpret(value);
    let exponent = (bits >> 23) & 0xff;
    if exponent == 0xff {
        sums.add::<u64>(index * WORDS + LIMBS, 1u64);
    } else {
        // The value is the mantissa times 2^(place - 150).
        let place = max(exponent, 1u32);
        let mantissa = (bits & 0x7f_ffff) | select(exponent == 0, 0u32, 0x80_0000u32);
        let shifted = u64::cast_from(mantissa) << u64::cast_from(place % 32);
        #[unroll]
        for part in 0..2usize {
            let limb = (shifted >> comptime!(32 * part as u64)) & 0xffff_ffffu64;
            sums.add::<u64>(index * WORDS + (place / 32) as usize + part, select(bits >> 31 == 0, limb, 0u64 - limb));
        }
    }
}

#[cube]
impl Buffer {
    /// Adds atomically to floats, or to sums from [`Launcher::exact_zeros`].
    #[allow(dead_code)] // `intrinsic!` calls only its expansion
    pub fn accumulate(&self, index: usize, value: Real) {
        let element = self.element();
        if comptime!(element == WORD) {
            add_exactly(self, index, f32::cast_from(value));
        } else {
            self.add::<Real>(index, value);
        }
    }
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    sums: Buffer,
    target: Buffer,
    len: usize,
}

#[cube]
fn round(args: &Args, #[comptime] _config: ()) {
    if ABSOLUTE_POS < args.len {
        let mut sum = 0.0f64;
        #[unroll]
        for step in 0..LIMBS {
            let limb = comptime!(LIMBS - 1 - step);
            let word = args.sums.load::<u64>(ABSOLUTE_POS * WORDS + limb);
            let signed = select(word >> 63u64 == 0, f64::cast_from(word), -f64::cast_from(0u64 - word));
            sum += signed * comptime!(2f64.powi(32 * limb as i32 - 150));
        }
        let is_finite = args.sums.load::<u64>(ABSOLUTE_POS * WORDS + LIMBS) == 0;
        let bits = select(is_finite, u32::reinterpret(f32::cast_from(sum)), comptime!(f32::NAN.to_bits()));
        args.target.store::<f32>(ABSOLUTE_POS, f32::reinterpret(bits));
    }
}

impl Launcher<'_> {
    /// A sum of nothing for each element of `like`.
    pub fn exact_zeros(&self, like: &DeviceTensor) -> DeviceTensor {
        self.zeros(&[like.len(), WORDS], WORD)
    }

    /// Rounds exact sums into the contiguous `target`. One with a term that was not finite gives NaN.
    pub fn round_sums(&self, sums: &DeviceTensor, target: &DeviceTensor) {
        let args = ArgsLaunch { sums: Binding::read(sums), target: Binding::write(target), len: target.len() };
        self.launch::<Args, ()>(self.elementwise("attention_round_sums", target.len()), round::expand, args, ());
    }
}
