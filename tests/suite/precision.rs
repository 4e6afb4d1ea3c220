//! f32 tensors on tensor cores.

use crate::harness::{Case, Learned, Meaning, Results, Target};
use burn::tensor::{
    DType::{BF16, F32},
    Tensor,
};
use burn_flash_attention::{Attention, Engine, Mask, Precision, Score, lookup};

tests! {
    All: each_precision, each_precision_with_rules;
    TensorCores: what_each_precision_plans;
    Host: a_coarser_precision_breaks_the_bound;
}

fn precisions(target: &Target) -> &'static [Precision] {
    match target.engine {
        Some(Engine::Hopper) => &[Precision::Bf16, Precision::F16],
        Some(Engine::Ampere) => &[Precision::Tf32, Precision::Bf16, Precision::F16],
        // These compute exactly, whatever is allowed.
        _ => &[Precision::Exact, Precision::Bf16],
    }
}

fn each_precision(target: &Target) {
    for &precision in precisions(target) {
        let case = Case { precision, ..Case::cross([2, 2, 140, 72], [1, 200, 40], F32).with_lse_gradient() };
        case.verify(target, &Attention::new().mask(Mask::causal()), &Meaning::causal());
    }
}

fn each_precision_with_rules(target: &Target) {
    let case = Case::new([1, 2, 150, 64], F32).learning_random(&[2, 99]).learning_random(&[2]);
    let case = Case { precision: precisions(target)[0], ..case };
    let meaning = Meaning::keeping(|at| at.q / 50 != at.kv / 70)
        .scoring(|score, at, read| score * 0.5 + read.at(0, &[at.head, at.distance]))
        .with_sinks(1);
    for is_deterministic in [false, true] {
        let build = |learned: &Learned<'_>| {
            let table = lookup(learned.get::<2>(0));
            Attention::new()
                .mask(Mask::keep(|at| (at.q / 50).ne(at.kv / 70)))
                .score(Score::from_fn(|score, at| score * 0.5 + table.at((at.head, at.distance))))
                .sinks(learned.get(1))
                .deterministic(is_deterministic)
        };
        case.verify_learned(target, build, &meaning);
    }
}

fn what_each_precision_plans(target: &Target) {
    let x = Tensor::<4>::empty([1, 1, 5, 64], (&target.device, F32));
    let plan = |attention: Attention| attention.plan(&x, &x, &x).unwrap();
    let default = plan(Attention::new());
    assert!(default.engine() == Some(Engine::Ampere) && default.to_string().contains("tf32"), "{default}");
    assert_eq!(plan(Attention::new().precision(Precision::Exact)).engine(), Some(Engine::Portable));
    let in_bf16 = plan(target.forced(Attention::new().precision(Precision::Bf16)));
    assert!(in_bf16.to_string().contains("in bf16"), "{in_bf16}");
}

fn a_coarser_precision_breaks_the_bound(target: &Target) {
    let case = Case::new([1, 1, 129, 64], F32);
    let [q, k, v] = [&case.q, &case.k, &case.v].map(|array| array.rounded(BF16));
    let results = Case { q, k, v, ..case.clone() }.run(target, &Attention::new());
    let faults = |rounding| case.faults(&Results { rounding, ..results.clone() }, &Meaning::full());
    assert!(faults(Precision::Bf16).is_empty() && !faults(Precision::Tf32).is_empty());
}
