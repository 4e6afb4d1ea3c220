//! The op among Burn's others: autodiff, checkpointing, fusion and threads.

use crate::harness::{Array, Case, Meaning, Target, assert_equal, launched, relative_error};
use burn::{
    module::Param,
    nn::Linear,
    tensor::{DType, Device, Tensor, s},
};
use burn_flash_attention::{Attention, Engine, Mask, Precision, Score, lookup, merge, param};

tests! {
    All: mixed_precision, one_tensor_in_three_places, only_some_inputs_learn, gradient_checkpointing,
        merged_parts_equal_the_whole;
    Engines: calls_from_several_threads, leaves_fusion_unbroken;
}

fn causal() -> Attention {
    Attention::new().mask(Mask::causal())
}

/// A few roundings in `dtype`, or a long sum in f32.
fn allowed_error(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 2f64.powi(-7),
        DType::F16 => 2f64.powi(-10),
        _ => 1e-5,
    }
}

/// f32 weights around an attention in any type, on views into one projection.
fn mixed_precision(target: &Target) {
    let parameter = |shape: &[usize], seed| Array::random(shape, seed).map(|value| value / 8.0);
    let gradient = |dtype, attend: &dyn Fn(Tensor<4>, Tensor<4>, Tensor<4>) -> Tensor<4>| {
        let linear = Linear {
            weight: Param::from_tensor(parameter(&[64, 192], 1).tensor(&target.device, DType::F32)),
            bias: Some(Param::from_tensor(parameter(&[192], 2).tensor(&target.device, DType::F32))),
        };
        let x = Array::random(&[1, 100, 64], 3).tensor::<3>(&target.device, DType::F32);
        let all = linear.forward(x).cast(dtype).reshape([1, 100, 3, 4, 16]).permute([2, 0, 3, 1, 4]);
        let [q, k, v] = [0, 1, 2].map(|part| all.clone().slice(s![part]).squeeze_dim::<4>(0));
        let gradients = attend(q, k, v).cast(DType::F32).sum().backward();
        let gradient = linear.weight.grad(&gradients).unwrap();
        assert_eq!(gradient.dtype(), DType::F32);
        Array::of(gradient)
    };
    // Hopper takes f32 only at the precision of a 16-bit type.
    let precision = if target.engine == Some(Engine::Hopper) { Precision::F16 } else { Precision::default() };
    for dtype in [DType::F16, DType::BF16, DType::F32] {
        let got = gradient(dtype, &|q, k, v| target.forced(Attention::new().precision(precision)).forward(q, k, v));
        let error = relative_error(&got, &gradient(dtype, &|q, k, v| Attention::new().reference(q, k, v)));
        // On a GPU, the products of the reference and of `Linear` round f32 to the precision of f16.
        let allowed = allowed_error(if target.is_gpu && dtype == DType::F32 { DType::F16 } else { dtype });
        assert!(error < allowed, "{dtype:?}: off by {error}");
    }
}

fn one_tensor_in_three_places(target: &Target) {
    let case = Case::new([1, 2, 70, 16], target.dtype());
    let apart = Case { k: case.q.clone(), v: case.q.clone(), ..case.clone() }.run(target, &causal());
    let x = case.q.tensor::<4>(&target.device, case.dtype).require_grad();
    let shared = x.clone() * 1.0;
    let out = target.forced(causal()).forward(shared.clone(), shared.clone(), shared);
    let gradients = (out.clone() * case.out_gradient.tensor(&target.device, case.dtype)).backward();
    assert_equal(&Array::of(out), &apart.out);
    let sums = (0..apart.q.values.len()).map(|flat| apart.q.values[flat] + apart.k.values[flat] + apart.v.values[flat]);
    let expected = Array { values: sums.collect(), ..apart.q.clone() };
    assert!(relative_error(&Array::of(x.grad(&gradients).unwrap()), &expected) < allowed_error(case.dtype));
}

/// The other inputs do not even have autodiff.
fn only_some_inputs_learn(target: &Target) {
    let case = Case::new([1, 2, 70, 16], target.dtype()).learning_random(&[1, 2, 70, 70]);
    let all = case.run_learned(target, |learned| causal().bias(learned.get(0)));
    let device = target.plain_device();
    for (learning, expected) in [&all.q, &all.k, &all.v, &all.learned[0]].into_iter().enumerate() {
        let arrays =
            [(&case.q, case.dtype), (&case.k, case.dtype), (&case.v, case.dtype), (&case.learned[0], DType::F32)];
        let mut inputs = arrays.map(|(array, dtype)| array.tensor::<4>(&device, dtype));
        inputs[learning] = inputs[learning].clone().autodiff().require_grad();
        let [q, k, v, bias] = inputs.clone();
        let out = target.forced(causal().bias(bias)).forward(q, k, v);
        let gradients = (out * case.out_gradient.tensor(&device, case.dtype)).backward();
        assert_equal(&Array::of(inputs[learning].grad(&gradients).unwrap()), expected);
    }
}

/// The ops that make q, k, v and the table are of the kind that checkpointing computes again.
fn gradient_checkpointing(target: &Target) {
    let gradients = |device: &Device| {
        let x = Array::random(&[2, 2, 60, 16], 1).tensor::<4>(device, target.dtype()).require_grad();
        let table = Array::random(&[2, 9], 2).tensor::<2>(device, DType::F32).require_grad();
        let halved = lookup(table.clone() * 0.5);
        let rule = Score::from_fn(|score, at| score + halved.at((at.head, at.distance)));
        let attention = target.forced(causal().score(rule));
        let layer = |x: Tensor<4>, _| attention.forward(x.clone() * 0.5, x.clone() + 1.0, -x.clone()) + x;
        let gradients = (0..2).fold(x.clone(), layer).square().backward();
        [Array::of(x.grad(&gradients).unwrap()), Array::of(table.grad(&gradients).unwrap())]
    };
    let with = gradients(&target.device.clone().gradient_checkpointing());
    for (with, without) in with.iter().zip(gradients(&target.device)) {
        assert!(relative_error(with, &without) < allowed_error(target.dtype()));
    }
}

/// The first rows have no key in any part, and the next have none in the later parts.
fn merged_parts_equal_the_whole(target: &Target) {
    let case = Case::cross([1, 2, 160, 16], [1, 150, 16], target.dtype()).with_lse_gradient().learning_random(&[2]);
    for has_sinks in [false, true] {
        let results = case.run_with(target, |learned, [q, k, v]| {
            merge([0..50, 50..51, 51..150].map(|keys| {
                let first = keys.start;
                let part = Attention::new().mask(Mask::keep(|at| (at.q - 10).ge(at.kv + param(first))));
                let part = if has_sinks && first == 0 { part.sinks(learned.get(0)) } else { part };
                let [k, v] = [&k, &v].map(|tensor| tensor.clone().slice(s![.., .., keys.clone()]));
                target.forced(part).forward_with_lse(q.clone(), k, v)
            }))
        });
        case.assert_meets(&results, &if has_sinks { Meaning::causal().with_sinks(0) } else { Meaning::causal() });
    }
}

/// They race to build the tables of one mask.
fn calls_from_several_threads(target: &Target) {
    let attention = Attention::new().mask(Mask::keep(|at| (at.q / 70).eq(at.kv / 70)));
    std::thread::scope(|scope| {
        for length in [150, 150, 150, 200] {
            let attention = &attention;
            scope.spawn(move || {
                let case = Case::new([1, 2, length, 16], target.dtype());
                (0..3).for_each(|_| case.verify(target, attention, &Meaning::keeping(|at| at.q / 70 == at.kv / 70)));
            });
        }
    });
}

/// The ops on either side of the call still become one kernel each.
fn leaves_fusion_unbroken(target: &Target) {
    let x = Array::random(&[1, 2, 70, 16], 1).tensor::<4>(&target.plain_device(), DType::F16);
    let (_out, kernels) = launched(target, || {
        let q = (x.clone() * 0.5 + 1.0).tanh();
        (target.forced(causal()).forward(q, x.clone(), x.clone()) * 2.0 + 1.0).exp()
    });
    assert!(matches!(kernels[..], [_, ours, _] if ours.ends_with("_forward")), "{kernels:?}");
}
