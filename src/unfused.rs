//! The calls of an attention that run in plain Burn ops on any backend, and store the score matrix.

use crate::{
    Attention, AttentionError, CachedKeys, Packing,
    axes::{as_batch, shared_keys, with_axes},
    calls::{Extra, or_panic},
    check::{Checked, check},
    dropout::draw_seed,
    placement::Placement,
    reference,
};
use burn::tensor::Tensor;

impl Attention {
    /// The same function as [`forward`](Self::forward) in plain Burn ops, computed in f32 or wider. It stores the score matrix.
    ///
    /// # Panics
    ///
    /// On bad input, with the message of [`try_forward`](Self::try_forward).
    #[track_caller]
    pub fn reference(&self, q: Tensor<4>, k: Tensor<4>, v: Tensor<4>) -> Tensor<4> {
        let keys = shared_keys(&q, [k, v]);
        or_panic(self.unfused(q, keys, &Placement::DENSE))
    }

    /// As [`reference`](Self::reference), for [`forward_packed`](Self::forward_packed). It reads the packing on the host.
    ///
    /// # Panics
    ///
    /// Where [`try_forward_packed`](Self::try_forward_packed) refuses the inputs. Settings that choose kernels do not apply.
    #[track_caller]
    pub fn reference_packed(&self, q: Tensor<3>, k: Tensor<3>, v: Tensor<3>, packing: &Packing) -> Tensor<3> {
        or_panic(packing.check_tokens(q.dims()[0], k.dims()[0]));
        or_panic(self.unfused(q, [k, v], &packing.placement))
    }

    /// As [`reference`](Self::reference), for [`forward_cached`](Self::forward_cached). It reads the lengths and the
    /// block table on the host.
    ///
    /// # Panics
    ///
    /// Where [`try_forward_cached`](Self::try_forward_cached) refuses the inputs. Settings that choose kernels do not apply.
    #[track_caller]
    pub fn reference_cached(&self, q: Tensor<3>, keys: &CachedKeys) -> Tensor<3> {
        let (pools, placement) = or_panic(keys.resolve(q.dims()[0]));
        or_panic(self.unfused(q, pools, &placement))
    }

    /// The attention map, `[B, Hq, Sq, Sk]` in f32 or wider, for looking at: the weights that the values are summed
    /// with, after the rules, the mask and any dropout. With sinks, a row sums to less than one.
    ///
    /// ```
    /// # use burn::tensor::{Device, Tensor};
    /// # use burn_flash_attention::{Attention, Mask};
    /// let x = Tensor::<4>::zeros([1, 1, 4, 8], &Device::flex());
    /// let causal = Attention::new().mask(Mask::causal());
    /// let second_row = causal.weights_for(x.clone(), x, [1]);
    /// assert_eq!(second_row.into_data().iter::<f32>().collect::<Vec<_>>(), [0.5, 0.5, 0.0, 0.0]);
    /// ```
    ///
    /// # Panics
    ///
    /// Where [`try_forward`](Self::try_forward) would return an error, with k for v.
    #[track_caller]
    pub fn weights(&self, q: Tensor<4>, k: Tensor<4>) -> Tensor<4> {
        let queries = q.dims()[2];
        self.weights_for(q, k, 0..queries)
    }

    /// The rows of [`weights`](Self::weights) for some `queries` of q, in their order. Only those rows are stored, and
    /// each keeps its position, which it would not in a slice of q.
    ///
    /// # Panics
    ///
    /// As `weights`, and if q has no such query.
    #[track_caller]
    pub fn weights_for(&self, q: Tensor<4>, k: Tensor<4>, queries: impl IntoIterator<Item = usize>) -> Tensor<4> {
        let [k, _] = shared_keys(&q, [k.clone(), k]);
        let checked = or_panic(self.checked(&q, [&k, &k], &Placement::DENSE));
        let count = checked.problem.queries;
        let row =
            |query| if query < count { Ok(query as i32) } else { Err(AttentionError::NoSuchQuery { query, count }) };
        let rows: Vec<i32> = or_panic(queries.into_iter().map(row).collect());
        reference::weights(&checked, q, k, &rows)
    }

    fn checked<const Q: usize, const K: usize>(
        &self,
        q: &Tensor<Q>,
        keys: [&Tensor<K>; 2],
        placement: &Placement,
    ) -> Result<Checked, AttentionError> {
        let mut checked = check(self, q, keys, placement)?;
        draw_seed(&mut checked.program);
        Ok(checked)
    }

    fn unfused<const Q: usize, const K: usize>(
        &self,
        q: Tensor<Q>,
        [k, v]: [Tensor<K>; 2],
        placement: &Placement,
    ) -> Result<Tensor<Q>, AttentionError> {
        let checked = self.checked(&q, [&k, &v], placement)?;
        Ok(with_axes(reference::attend(&checked, placement, [as_batch(q), as_batch(k), as_batch(v)], Extra::Lse).0))
    }
}
