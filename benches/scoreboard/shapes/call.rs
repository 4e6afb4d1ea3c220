//! Our side of a shape: its tensors, and the call.

use super::shape::{Kind, Rule, Shape};
use crate::backward_from::seeded;
use burn::tensor::{Bool, Device, Distribution, Int, Tensor};
use burn_flash_attention::{Attention, CachedKeys, Engine, Mask, Packing, param, rule::IntExpr};
use std::any::Any;

const PAGE: usize = 64;
const WINDOW: usize = 256;
const BLOCK: usize = 128;

fn ints(values: impl IntoIterator<Item = usize>, device: &Device) -> Tensor<1, Int> {
    Tensor::from_data(values.into_iter().map(|value| value as i32).collect::<Vec<_>>().as_slice(), device)
}

/// Builds the attention of one call. Its argument asks for learned tensors to be tracked.
type Build = Box<dyn Fn(bool) -> Attention>;

fn build(shape: &Shape, device: &Device) -> Build {
    let ([heads, _], [queries, keys]) = (shape.heads, shape.lengths);
    let shared = |attention: Attention| -> Build { Box::new(move |_| attention.clone()) };
    let masked = |mask| shared(Attention::new().mask(mask));
    let bias = || Tensor::random([1, heads, queries, keys], Distribution::Normal(0.0, 1.0), (device, shape.dtype()));
    match shape.rule {
        Rule::None => shared(Attention::new()),
        Rule::Causal => masked(Mask::causal()),
        Rule::Window => masked(Mask::last_keys(WINDOW)),
        // The mask is new at each call, as in the drop-in function and the modules.
        Rule::Padding => {
            let is_hidden = |i: usize| usize::from(i % keys >= keys - i / keys * 37 % keys.div_ceil(2));
            let hidden: Tensor<4, Bool> =
                ints((0..shape.batch * keys).map(is_hidden), device).reshape([shape.batch, 1, 1, keys]).equal_elem(1);
            Box::new(move |_| Attention::new().mask(Mask::hide(hidden.clone())))
        }
        Rule::Bias => shared(Attention::new().bias(bias())),
        Rule::LearnedBias => {
            let bias = bias();
            Box::new(move |is_tracked| {
                Attention::new().bias(if is_tracked { bias.clone().autodiff().require_grad() } else { bias.clone() })
            })
        }
        Rule::Natten => masked(Mask::keep(|at| {
            let [side, radius] = [128usize, 6].map(param);
            let near = |q: IntExpr, k: IntExpr| (k - q.clamp(radius, side - 1 - radius)).abs().le(radius);
            near(at.q / side, at.kv / side) & near(at.q % side, at.kv % side)
        })),
        Rule::Blocks => {
            let count = queries / BLOCK;
            let is_kept = |row: usize, block: usize| (block * 7 + row * 3 + row / count).is_multiple_of(16);
            let picks = (0..heads * count).flat_map(|row| (0..count).filter(move |&block| is_kept(row, block)));
            let picks = ints(picks, device).reshape([1, heads, count, count / 16]);
            Box::new(move |_| Attention::new().mask(Mask::blocks(picks.clone(), BLOCK)))
        }
    }
}

type Attend<const D: usize> = Box<dyn Fn(Attention, [Tensor<D>; 3]) -> Tensor<D>>;

/// A call on a batch, which has four axes, or on a pack.
struct Typed<const D: usize> {
    /// q, k, v and the incoming gradient. In a cache, k and v are never read.
    tensors: [Tensor<D>; 4],
    attend: Attend<D>,
    build: Build,
    is_trained: bool,
}

/// Results are held only so that fusion does not skip their work.
pub trait Call {
    fn forward(&self) -> Box<dyn Any>;
    /// A loss whose backward pass starts from the incoming gradient.
    fn loss(&self) -> Tensor<1>;
    /// The output and the gradients, flattened.
    fn results(&self, engine: Option<Engine>) -> Vec<Tensor<1>>;
}

/// A batch lies as a projection leaves it, with the heads of a token side by side.
pub fn call(shape: &Shape, device: &Device) -> Box<dyn Call> {
    let &Shape { batch, heads: [heads, key_heads], lengths: [queries, keys], sizes: [size, value_size], .. } = shape;
    // Burn would pad the rows of any shape but a flat one. Neither a projection's heads nor a `KvCache`'s pages have gaps.
    let random = |dims: [usize; 4]| {
        let flat = [dims.iter().product::<usize>()];
        Tensor::<1>::random(flat, Distribution::Normal(0.0, 1.0), (device, shape.dtype())).reshape(dims)
    };
    let (build, is_trained) = (build(shape, device), shape.passes().len() > 1);
    let all = |batch, queries, keys| {
        [(queries, heads, size), (keys, key_heads, size), (keys, key_heads, value_size), (queries, heads, value_size)]
            .map(|(length, heads, size)| random([batch, length, heads, size]))
    };
    let (tensors, attend): (_, Attend<3>) = match shape.kind {
        Kind::Train | Kind::Infer => {
            let tensors = all(batch, queries, keys).map(|tensor| tensor.swap_dims(1, 2));
            let attend: Attend<4> = Box::new(|attention, [q, k, v]| attention.forward(q, k, v));
            return Box::new(Typed { tensors, attend, build, is_trained });
        }
        Kind::Pack => {
            let (tokens, packing) = (shape.offsets()[batch], Packing::offsets(ints(shape.offsets(), device)));
            (all(1, tokens, tokens), Box::new(move |attention, [q, k, v]| attention.forward_packed(q, k, v, &packing)))
        }
        Kind::Cache | Kind::Latent => {
            // The sequences took their pages in turn, from the pool's end.
            let pages = keys.div_ceil(PAGE);
            let table = (0..batch * pages).map(|i| batch * pages - 1 - (i % pages * batch + i / pages));
            let pool = |size| random([batch * pages, key_heads, PAGE, size]);
            let k = pool(size);
            let v = if shape.kind == Kind::Latent { k.clone() } else { pool(value_size) };
            let keys =
                CachedKeys::paged(k, v, ints(table, device).reshape([batch, pages]), ints(vec![keys; batch], device))
                    .value_size(value_size);
            (all(1, batch * queries, 1), Box::new(move |attention, [q, ..]| attention.forward_cached(q, &keys)))
        }
    };
    Box::new(Typed { tensors: tensors.map(|tensor| tensor.squeeze_dim(0)), attend, build, is_trained })
}

impl<const D: usize> Typed<D> {
    /// The output and the inputs.
    fn run(&self, engine: Option<Engine>, is_tracked: bool) -> (Tensor<D>, [Tensor<D>; 3]) {
        let inputs = std::array::from_fn(|input| self.tensors[input].clone());
        let inputs = if is_tracked { inputs.map(|input| input.autodiff().require_grad()) } else { inputs };
        ((self.attend)(engine.into_iter().fold((self.build)(is_tracked), Attention::engine), inputs.clone()), inputs)
    }
}

impl<const D: usize> Call for Typed<D> {
    fn forward(&self) -> Box<dyn Any> {
        Box::new(self.run(None, false).0)
    }

    fn loss(&self) -> Tensor<1> {
        seeded(self.run(None, true).0, self.tensors[3].clone())
    }

    fn results(&self, engine: Option<Engine>) -> Vec<Tensor<1>> {
        let (out, leaves) = self.run(engine, self.is_trained);
        let mut results = vec![out.clone().inner()];
        if self.is_trained {
            let gradients = seeded(out, self.tensors[3].clone()).backward();
            results.extend(leaves.map(|leaf| leaf.grad(&gradients).expect("every input has one")));
        }
        results.into_iter().map(|result| result.flatten(0, D - 1)).collect()
    }
}
