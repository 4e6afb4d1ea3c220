//! The backward pass of one block of the scores, for a caller that keeps no autodiff graph.

use crate::{
    Attention, AttentionError, Plan,
    axes::shared_keys,
    check::{Checked, check, check_devices, real_dtype},
    placement::Placement,
    reference,
};
use burn::tensor::Tensor;

impl Attention {
    /// What one shard of the keys adds to the gradients, in the order q, k, v. It runs no forward pass and records no
    /// graph, so ring attention can pass its keys round again in place of keeping them all.
    ///
    /// `merged` is the output and the log-sum-exp of these queries over *all* keys, as [`merge`](crate::merge) gives
    /// them, and `out_gradient` is the gradient of that output. Add up the gradients of q over the shards of keys, and
    /// those of k and v over the shards of queries. Give each call its [`position_offsets`](Self::position_offsets).
    ///
    /// Dropout, and a learned tensor in a rule, are errors: they need the graph of
    /// [`forward_with_lse`](Self::forward_with_lse).
    ///
    /// ```
    /// # use burn::tensor::{Device, Distribution, Tensor};
    /// # use burn_flash_attention::{Attention, AttentionError, Mask, merge};
    /// # let random = |rows| Tensor::<4>::random([1, 2, rows, 16], Distribution::Default, &Device::flex());
    /// let (q, keys, out_gradient) = (random(8), [random(4), random(4)], random(8));
    /// let shard = |number: usize| Attention::new().mask(Mask::causal()).position_offsets(0, 4 * number);
    /// let merged = merge([0, 1].map(|n| shard(n).forward_with_lse(q.clone(), keys[n].clone(), keys[n].clone())));
    /// let [dq, dk, dv] = shard(1).backward_shard(q, keys[1].clone(), keys[1].clone(), merged, out_gradient)?;
    /// # assert_eq!([dq.dims()[2], dk.dims()[2], dv.dims()[2]], [8, 4, 4]);
    /// # Ok::<(), AttentionError>(())
    /// ```
    pub fn backward_shard(
        &self,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
        merged: (Tensor<4>, Tensor<3>),
        out_gradient: Tensor<4>,
    ) -> Result<[Tensor<4>; 3], AttentionError> {
        let [q, k, v, out, out_gradient] = [q, k, v, merged.0, out_gradient].map(Tensor::without_autodiff);
        let (lse, own) = (merged.1.without_autodiff(), [q.clone(), k.clone(), v.clone()]);
        let [k, v] = shared_keys(&q, [k, v]);
        let mut checked = check(self, &q, [&k, &v], &Placement::DENSE)?;
        (checked.is_backward, checked.problem.has_backward) = (true, true);
        self.check_shard(&checked, &q, [&out, &out_gradient], &lse)?;
        let plan = Plan::new(self, &checked, &Placement::DENSE, (&q, [&k, &v]))?;
        if checked.problem.is_empty() {
            return Ok(own.map(|input| input.zeros_like()));
        }

        let dtype = q.dtype();
        let [out, out_gradient] = [out, out_gradient].map(|tensor| tensor.cast(dtype));
        let gradients = match plan.fused {
            #[cfg(feature = "cubecl")]
            Some(plan) => self.fused(checked, plan, &Placement::DENSE).backward([q, k, v], out, lse, out_gradient),
            _ => reference::backward_shard(&checked, [q, k, v], out, lse, out_gradient),
        };
        let is_shared = own[1].dims()[0] < own[0].dims()[0];
        let [dq, dk, dv] = gradients;
        let summed =
            |each: Tensor<4>| if is_shared { each.cast(real_dtype(dtype)).sum_dim(0).cast(dtype) } else { each };
        Ok([dq, summed(dk), summed(dv)])
    }

    fn check_shard(
        &self,
        checked: &Checked,
        q: &Tensor<4>,
        [out, out_gradient]: [&Tensor<4>; 2],
        lse: &Tensor<3>,
    ) -> Result<(), AttentionError> {
        let Checked { problem, program, .. } = checked;
        if self.dropout > 0.0 {
            return Err(AttentionError::NeedsGraph { what: "dropout" });
        }
        if let Some(number) = program.learned().next() {
            return Err(AttentionError::NeedsGraph { what: program.captures[number].name });
        }
        let (whole, rows) = (problem.output_shape().to_vec(), problem.row_shape().to_vec());
        let given = [
            ("the merged output", out.dims().to_vec(), &whole, out.dtype(), out.device()),
            ("the merged log-sum-exp", lse.dims().to_vec(), &rows, lse.dtype(), lse.device()),
            (
                "the gradient of the output",
                out_gradient.dims().to_vec(),
                &whole,
                out_gradient.dtype(),
                out_gradient.device(),
            ),
        ];
        given.into_iter().try_for_each(|(tensor, found, expected, dtype, device)| match () {
            () if found != *expected => Err(AttentionError::MergedShape { tensor, found, expected: expected.clone() }),
            () if !dtype.is_float() => Err(AttentionError::Quantized { tensor }),
            () => check_devices(&q.device(), [(tensor, device)].into_iter()),
        })
    }
}
