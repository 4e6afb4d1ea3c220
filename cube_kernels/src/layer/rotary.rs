//! The RMS norm of each head of q and k, their rotation, the cast and the append to a cache, in one launch; and their
//! gradients in another.
//!
//! ```text
//! forward:   n = x / rms(x);  y = turn(n * gain)
//! backward:  g = turn back(dy);  dgain += g * n;  dx = (g * gain - n * mean(g * gain * n)) / rms(x)
//! ```

use super::lane::{HeadLane, HeadRow, HeadShape, as_row};
use crate::{
    geometry::Indices,
    launch::{DeviceTensor, Launcher, Real, Spec, View, real},
};
use cubecl::{ir::ElemType, prelude::*};

/// The most partial sums of a gain's gradient for each head.
const MOST_SHARES: usize = 256;

/// How the heads of some tokens turn. Tensors of heads are `[1, heads, tokens, channels]`.
#[derive(Debug, Clone)]
pub struct Turning {
    /// Of each token.
    pub positions: DeviceTensor,
    /// Of each pair that turns, if any does.
    pub frequencies: Option<DeviceTensor>,
    /// A pair is two neighbours, and not a channel of the first half with its twin in the second.
    pub is_interleaved: bool,
    /// The gain and the epsilon of the norms of q and of k.
    pub norms: [Option<(DeviceTensor, f64)>; 2],
}

/// One of q, k and v.
#[derive(CubeType, CubeLaunch)]
struct Heads {
    /// Backward reads it only for a norm.
    input: View,
    /// Absent in forward.
    incoming: View,
    output: View,
    gain: View,
    /// In backward, a partial sum for each head and share.
    gain_gradient: View,
    epsilon: InputScalar,
    count: i32,
    /// If they are bound, `output` is a pool of pages, and a token goes to its place among all their rows.
    places: Indices,
    page_size: i32,
    capacity: i32,
    #[cube(comptime)]
    shape: HeadShape,
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    heads: Sequence<Heads>,
    positions: Indices,
    frequencies: View,
    tokens: i32,
    /// A cube takes every so many tokens.
    shares: i32,
    /// The cubes of one share, for all the tensors.
    groups: usize,
}

#[cube]
impl Heads {
    fn row(&self, view: &View, head: i32, token: i32) -> HeadRow {
        HeadRow { offset: view.offset(0i32, head, token), exists: head < self.count }
    }

    fn forward(&self, args: &Args, head: i32, token: i32) {
        let mut lane = HeadLane::new(self.shape);
        let mut values = lane.load(&self.input, self.row(&self.input, head, token));
        if self.gain.buffer.is_bound() {
            let gains = lane.load_vector(&self.gain);
            lane.normalize(&mut values, self.epsilon.get::<Real>());
            lane.multiply(&mut values, &gains);
        }
        lane.turn(&mut values, &args.frequencies, args.positions.at(0i32, token), false);
        if self.places.is_bound() {
            let place = self.places.at(0i32, token);
            let offset = self.output.offset(max(place, 0i32) / self.page_size, head, max(place, 0i32) % self.page_size);
            lane.store(
                &self.output,
                HeadRow { offset, exists: head < self.count && place >= 0 && place < self.capacity },
                &values,
            );
        } else {
            lane.store(&self.output, self.row(&self.output, head, token), &values);
        }
    }

    fn backward(&self, args: &Args, head: i32, share: i32) {
        let mut lane = HeadLane::new(self.shape);
        let mut to_gains = lane.filled(real(0.0));
        for token in range_stepped(share, args.tokens, args.shares) {
            let mut gradients = lane.load(&self.incoming, self.row(&self.incoming, head, token));
            lane.turn(&mut gradients, &args.frequencies, args.positions.at(0i32, token), true);
            if self.gain.buffer.is_bound() {
                let gains = lane.load_vector(&self.gain);
                let mut normed = lane.load(&self.input, self.row(&self.input, head, token));
                let factor = lane.normalize(&mut normed, self.epsilon.get::<Real>());
                lane.add_products(&mut to_gains, &gradients, &normed);
                lane.multiply(&mut gradients, &gains);
                lane.differentiate_norm(&mut gradients, &normed, factor);
            }
            lane.store(&self.output, self.row(&self.output, head, token), &gradients);
        }
        if self.gain.buffer.is_bound() {
            lane.store(&self.gain_gradient, self.row(&self.gain_gradient, head, share), &to_gains);
        }
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] is_backward: bool) {
    let share = (CUBE_POS / args.groups) as i32;
    // Of the cube's heads, if those of each tensor were padded to whole cubes.
    let mut first = (CUBE_POS % args.groups) as i32;
    #[unroll]
    for tensor in 0..args.heads.len() {
        let heads = &args.heads[tensor];
        let (each, lanes) = (comptime!(heads.shape.heads as i32), comptime!(heads.shape.lanes as u32));
        if share < args.shares && first >= 0 && first * each < heads.count {
            let head = first * each + (UNIT_POS / lanes) as i32;
            if is_backward {
                heads.backward(args, head, share);
            } else {
                heads.forward(args, head, share);
            }
        }
        first -= (heads.count + each - 1) / each;
    }
}

fn swap_tokens_and_heads(tensor: &mut DeviceTensor) {
    [&mut tensor.shape, &mut tensor.strides].into_iter().for_each(|axes| axes.swap(1, 2));
}

/// An uninitialised pack of the heads and channels of `like`.
fn empty_pack(launcher: &Launcher<'_>, like: &DeviceTensor, tokens: usize, dtype: ElemType) -> DeviceTensor {
    let mut pack = launcher.empty(&[1, tokens, like.shape[1], like.shape[3]], dtype);
    swap_tokens_and_heads(&mut pack);
    launcher.address([&pack, like]);
    pack
}

impl Turning {
    /// For tensor number `which` of q, k and v, whose heads are those of `output`.
    fn bind(&self, launcher: &Launcher<'_>, which: usize, output: &DeviceTensor) -> HeadsLaunch {
        let norm = self.norms.get(which).and_then(Option::as_ref);
        let pairs = self.frequencies.as_ref().filter(|_| which < 2).map_or(0, DeviceTensor::len);
        let (lanes, heads) = if launcher.hardware.is_cpu { (1, 1) } else { (16, 8) };
        HeadsLaunch {
            input: View::absent(),
            incoming: View::absent(),
            output: View::write(output),
            gain: norm.map_or_else(View::absent, |(gain, _)| as_row(gain)),
            gain_gradient: View::absent(),
            epsilon: InputScalar::new(norm.map_or(0.0, |&(_, epsilon)| epsilon), launcher.real),
            count: output.shape[1] as i32,
            places: Indices::bind(None),
            page_size: 1,
            capacity: 0,
            shape: HeadShape { size: output.shape[3], pairs, is_interleaved: self.is_interleaved, lanes, heads },
        }
    }

    fn launch(&self, launcher: &Launcher<'_>, heads: Vec<HeadsLaunch>, shares: usize, is_backward: bool) {
        let (shape, name) =
            (heads[0].shape, if is_backward { "attention_rotary_backward" } else { "attention_rotary" });
        let groups = heads.iter().map(|own| (own.count as usize).div_ceil(shape.heads)).sum();
        let args = ArgsLaunch {
            heads: heads.into_iter().collect(),
            positions: Indices::bind(Some(&self.positions)),
            frequencies: self.frequencies.as_ref().map_or_else(View::absent, as_row),
            tokens: self.positions.len() as i32,
            shares: shares as i32,
            groups,
        };
        let spec = Spec { name, units: shape.lanes * shape.heads, cubes: shares * groups };
        launcher.launch::<Args, bool>(spec, kernel::expand, args, is_backward);
    }

    /// Queues the turning of q and k, and gives them as `dtype`.
    pub fn forward(&self, client: &Client, inputs: &[DeviceTensor; 2], dtype: ElemType) -> [DeviceTensor; 2] {
        let (launcher, tokens) = (Launcher::for_values(client, inputs[0].dtype), self.positions.len());
        let outputs = inputs.each_ref().map(|input| empty_pack(&launcher, input, tokens, dtype));
        let heads = [0, 1].map(|which| HeadsLaunch {
            input: View::read(&inputs[which]),
            ..self.bind(&launcher, which, &outputs[which])
        });
        self.launch(&launcher, heads.into(), tokens, false);
        outputs
    }

    /// As [`Self::forward`] for q, in the type of the `pools`. k and v go into those, as in [`append`](crate::append).
    pub fn forward_into(
        &self,
        client: &Client,
        inputs: &[DeviceTensor; 3],
        pools: &[DeviceTensor; 2],
        places: &DeviceTensor,
    ) -> DeviceTensor {
        let (launcher, tokens) = (Launcher::for_values(client, inputs[0].dtype), self.positions.len());
        let q = empty_pack(&launcher, &inputs[0], tokens, pools[0].dtype);
        launcher.address(inputs.iter().chain(pools));
        let (page_size, capacity) = (pools[0].shape[2] as i32, (pools[0].shape[0] * pools[0].shape[2]) as i32);
        let heads = [&q, &pools[0], &pools[1]].into_iter().enumerate().map(|(which, output)| {
            let (input, places) = (View::read(&inputs[which]), Indices::bind((which > 0).then_some(places)));
            HeadsLaunch { input, places, page_size, capacity, ..self.bind(&launcher, which, output) }
        });
        self.launch(&launcher, heads.collect(), tokens, false);
        q
    }

    /// Queues the gradients of q and k, as `dtype`, and then those of the gains. `inputs` holds those of q and k that have
    /// a norm.
    pub fn backward(
        &self,
        client: &Client,
        incoming: &[DeviceTensor; 2],
        inputs: &[Option<DeviceTensor>; 2],
        dtype: ElemType,
    ) -> Vec<DeviceTensor> {
        let (launcher, tokens) = (Launcher::for_values(client, dtype), self.positions.len());
        let shares = if self.norms.iter().any(Option::is_some) { tokens.min(MOST_SHARES) } else { tokens };
        let gradients = incoming.each_ref().map(|like| empty_pack(&launcher, like, tokens, dtype));
        let sums = inputs.each_ref().map(|input| Some(empty_pack(&launcher, input.as_ref()?, shares, launcher.real)));
        let heads = [0, 1].map(|which| HeadsLaunch {
            input: inputs[which].as_ref().map_or_else(View::absent, View::read),
            incoming: View::read(&incoming[which]),
            gain_gradient: sums[which].as_ref().map_or_else(View::absent, View::write),
            ..self.bind(&launcher, which, &gradients[which])
        });
        self.launch(&launcher, heads.into(), shares, true);
        let of_gains = sums.into_iter().zip(&self.norms).filter_map(|(sums, norm)| {
            let (mut sums, (gain, _)) = (sums?, norm.as_ref()?);
            swap_tokens_and_heads(&mut sums);
            Some(launcher.sum_rows(&sums, gain.dtype))
        });
        gradients.into_iter().chain(of_gains).collect()
    }
}
