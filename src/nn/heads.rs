//! The projections around an attention, as the stand-ins for Burn's modules have them.

use super::{overrides::with_dropout, projection::Products};
use crate::{Attention, Packing, warning::warn_once};
use burn::{
    nn::{Dropout, Linear},
    tensor::Tensor,
};

/// Burn's default, which leaves a hidden key no weight either.
const DEFAULT_MIN_FLOAT: f64 = -1.0e4;

pub(super) fn report_min_float(module: &str, min_float: f64) {
    if min_float > DEFAULT_MIN_FLOAT {
        warn_once(format!("{module} gives a hidden key no weight, and not the `min_float` of {min_float}"));
    }
}

/// The parts of a module.
pub(super) struct Heads<'a> {
    pub name: &'static str,
    /// To queries, keys and values, and from the joined heads.
    pub projections: [&'a Linear; 4],
    /// The setting that gives the channels of the input of keys and values.
    pub key_setting: &'static str,
    pub dropout: &'a Dropout,
    pub head_size: usize,
    pub quiet_softmax: bool,
    pub products: Products,
}

impl Heads<'_> {
    /// k and v.
    #[track_caller]
    pub fn keys(&self, [key, value]: [Tensor<3>; 2]) -> [Tensor<4>; 2] {
        [self.split(1, key), self.split(2, value)]
    }

    #[track_caller]
    pub fn attend(&self, query: Tensor<3>, [k, v]: [Tensor<4>; 2], attention: &Attention) -> Tensor<3> {
        let q = self.split(0, query);
        let out = self.settings(attention, &q).forward(q, k, v);
        self.products.finish(self.projections[3], out.swap_dims(1, 2).flatten(2, 3))
    }

    /// Self-attention on `[tokens, channels]`.
    #[track_caller]
    pub fn attend_packed(&self, x: Tensor<2>, packing: &Packing, attention: &Attention) -> Tensor<2> {
        let x = self.products.lower(x);
        let [q, k, v] = [0, 1, 2].map(|input| {
            let [tokens, channels] = [x.dims()[0], self.projections[input].weight.dims()[1]];
            self.project(input, x.clone()).reshape([tokens, channels / self.head_size, self.head_size])
        });
        self.products
            .finish(self.projections[3], self.settings(attention, &q).forward_packed(q, k, v, packing).flatten(1, 2))
    }

    #[track_caller]
    fn project<const D: usize>(&self, input: usize, x: Tensor<D>) -> Tensor<D> {
        let (setting, projection) = (if input == 0 { "d_model" } else { self.key_setting }, self.projections[input]);
        super::assert_channels(["query", "key", "value"][input], &x.dims(), (setting, projection.weight.dims()[0]));
        self.products.project(projection, x)
    }

    #[track_caller]
    fn split(&self, input: usize, x: Tensor<3>) -> Tensor<4> {
        let projected = self.project(input, x);
        let [batch, length, channels] = projected.dims();
        projected.reshape([batch, length, channels / self.head_size, self.head_size]).swap_dims(1, 2)
    }

    /// In a batch and in a pack, the heads are the second axis of `q`.
    #[track_caller]
    fn settings<const D: usize>(&self, attention: &Attention, q: &Tensor<D>) -> Attention {
        let attention =
            self.products.attention(with_dropout(attention, self.name, self.dropout.prob, self.dropout), self.name);
        if !self.quiet_softmax {
            return attention;
        }
        assert!(attention.sinks.is_none(), "a quiet softmax is a sink of zero; turn it off to pass sinks of your own");
        attention.sinks(Tensor::zeros([q.dims()[1]], &q.device()))
    }
}
