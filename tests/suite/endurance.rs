//! Long runs: the same bits every time, and no growth in memory.

use crate::{
    backward_from::seeded,
    harness::{Array, Pack, Target},
};
use burn::tensor::{DType, Tensor};
use burn_flash_attention::{Attention, Mask, Packing};

tests! {
    Engines: repeats_under_memory_pressure, memory_stays_flat;
}

/// The output and the gradient of x, which is q, k and v: as a pack, and then as a batch of its heads.
fn both_passes(attention: &Attention, x: &Tensor<3>, packing: &Packing) -> [Tensor<3>; 2] {
    let leaf = x.clone().autodiff().require_grad();
    let packed = attention
        .forward_packed(leaf.clone(), leaf.clone(), leaf.clone(), packing)
        .unsqueeze_dim::<4>(0)
        .swap_dims(1, 2);
    let out: Tensor<3> = attention.forward(packed.clone(), packed.clone(), packed).swap_dims(1, 2).squeeze_dim(0);
    let gradient = leaf.grad(&seeded(out.clone(), x.clone()).backward()).unwrap();
    [out.inner(), gradient]
}

/// Between the runs, tensors of NaN come and go, so that each run gets other memory with other contents.
fn repeats_under_memory_pressure(target: &Target) {
    let (lengths, heads, runs) = target.size(([30, 1, 70], 1, 4), ([700, 1, 1500], 8, 1000));
    let (pack, device) = (Pack::of(&lengths), target.plain_device());
    let x = Array::random(&[pack.tokens()[0], heads, 64], 1).tensor::<3>(&device, DType::BF16);
    let run = |is_deterministic| {
        let attention = target.forced(Attention::new().mask(Mask::causal()).deterministic(is_deterministic));
        both_passes(&attention, &x, &pack.packing(&device))
    };
    let [first_out, first_gradient] = run(true);
    // The default backward adds in any order, so its sums may round to the next value. A lost or doubled tile moves
    // its rows by far more than a step of bf16.
    let row_norms = |rows: Tensor<3>| rows.cast(DType::F32).square().sum_dim(2).sqrt();
    let allowed = row_norms(first_gradient.clone()) * 2f64.powi(-6);
    let (first, mut held) = ([first_out, first_gradient.clone()].map(Tensor::into_data), [None, None, None]);
    for number in 0..2 * runs {
        let (len, is_deterministic) = (x.shape().num_elements() * (1 + number * 7 % 13) / 4, number % 2 == 1);
        held[number % 3] = Some(Tensor::<1>::full([len], f32::NAN, &device));
        let [out, gradient] = run(is_deterministic);
        assert!(out.into_data() == first[0], "the output of run {number} differs");
        if is_deterministic {
            assert!(gradient.into_data() == first[1], "the gradient of run {number} differs");
        } else {
            let errors = row_norms(gradient.cast(DType::F32) - first_gradient.clone().cast(DType::F32));
            let are_close = errors.lower_equal(allowed.clone()).into_data();
            assert!(are_close.iter::<bool>().all(|is_close| is_close), "the gradient of run {number} is off");
        }
    }
}

/// Each step has a new mask and a new packing, which keep tables and schedules.
fn memory_stays_flat(target: &Target) {
    let device = target.plain_device();
    let x = Array::random(&[150, 1, 64], 1).tensor::<3>(&device, DType::BF16);
    let in_use_after = |steps: usize| {
        let last = (0..steps).fold(x.clone(), |x, step| {
            let attention = target.forced(Attention::new().mask(Mask::keep(|at| at.distance.ge(0))).dropout(0.1));
            let [_, gradient] =
                both_passes(&attention, &x, &Pack::of(&[step % 150, 150 - step % 150]).packing(&device));
            x - gradient * 1e-4
        });
        assert!(Array::of(last).values.iter().all(|value| value.is_finite()));
        device.sync().unwrap();
        device.memory_pool_usage().expect("CubeCL has a memory pool").bytes_in_use
    };
    let (early, late) = (in_use_after(3), in_use_after(target.size(20, 10_000)));
    assert!(late <= early, "{early} bytes were in use after three steps, and {late} at the end");
}
