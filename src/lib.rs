//! Flash and flex attention for [Burn](https://burn.dev): one fused, differentiable op whose mask and
//! score rule you write in Rust. It never stores the score matrix, forward or backward.
//!
//! ```
//! use burn::tensor::{Device, Distribution, Tensor};
//! use burn_flash_attention::{Attention, Mask, Score, lookup};
//!
//! # let device = Device::flex().autodiff();
//! let random = |shape: [usize; 4]| Tensor::<4>::random(shape, Distribution::Default, &device);
//! // [batch, heads, length, head size]; four query heads share two key heads.
//! let (q, k, v) = (random([1, 4, 48, 16]), random([1, 2, 48, 16]), random([1, 2, 48, 16]));
//!
//! let learned = Tensor::<2>::zeros([4, 17], &device).require_grad();
//! let table = lookup(learned.clone());
//! let attn = Attention::new()
//!     .mask(Mask::causal() | Mask::keep(|at| at.kv.lt(8)))
//!     .score(Score::from_fn(|score, at| score + table.at((at.head, at.distance.clamp(-8, 8) + 8))));
//!
//! let gradients = attn.forward(q, k, v).sum().backward();
//! assert_eq!(learned.grad(&gradients).unwrap().dims(), [4, 17]);
//! ```
//!
//! Start at [`Attention`]. [`Mask`] and [`Score`] hold the built-in rules, and [`rule`] the language
//! in which to write your own. [`Packing`] describes sequences of different lengths in one tensor, and
//! [`KvCache`] and [`CachedKeys`] the keys of decoding. [`nn`] has ready modules, and [`linear()`],
//! [`Rotary`], [`layer_norm`] and [`rms_norm`] are the parts for layers of your own.

mod attention;
mod axes;
mod cache;
mod calls;
mod check;
mod count;
mod drop_in;
mod dropout;
mod error;
mod fp8;
mod linear;
mod mask;
mod merge;
pub mod nn;
mod norm;
#[cfg(feature = "cubecl")]
mod op;
mod overwrite;
mod packing;
mod placement;
mod plan;
mod reference;
mod rotary;
pub mod rule;
mod score;
mod shard_backward;
mod unfused;
mod warning;

pub use attention::Attention;
pub use burn_flash_attention_kernels::{Precision, plan::Engine};
pub use cache::{CacheError, CachedKeys, KvCache, KvCacheConfig, SequenceId, Step};
pub use drop_in::attention;
pub use error::AttentionError;
pub use linear::{linear, linear_with};
pub use mask::{Mask, Sparsity};
pub use merge::{merge, merge_packed};
pub use norm::{layer_norm, rms_norm};
pub use overwrite::overwrite;
pub use packing::Packing;
pub use plan::Plan;
pub use rotary::Rotary;
pub use rule::{lookup, param, select, sum};
pub use score::Score;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
