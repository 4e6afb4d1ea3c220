//! Bad input: the message names the cause and the remedy, and nothing is launched.

use crate::{
    harness::{Target, launched, panic_message, warnings},
    masks::{bools, ints},
};
use burn::tensor::{DType, Device, Tensor};
use burn_flash_attention::{
    Attention, AttentionError, Engine, Mask, Precision, Score, lookup, merge, merge_packed, param, sum,
};

tests! {
    All: shapes, dtypes, scales_and_softcaps, dropouts_and_limits, tensors_of_built_in_rules, rules_that_cannot_compile;
    Portable: devices, forced_engine_on_f32;
    Host: engine_without_cubecl_is_reported;
    TensorCores: forced_engine_that_does_not_fit;
    Host: panics_carry_the_message, parts_that_do_not_merge, rule_after_a_panic_in_another;
}

const SHAPE: [usize; 4] = [2, 4, 5, 16];

fn tensor(target: &Target, shape: [usize; 4]) -> Tensor<4> {
    Tensor::empty(shape, (&target.device, DType::F16))
}

#[track_caller]
fn assert_refused(target: &Target, attention: &Attention, inputs: [Tensor<4>; 3], expected: &[&str]) {
    let [q, k, v] = inputs;
    let (results, kernels) = launched(target, || (attention.plan(&q, &k, &v), attention.try_forward(q, k, v)));
    let (Err(planning), Err(error)) = results else { panic!("the call was taken, despite {expected:?}") };
    let message = error.to_string();
    assert_eq!(planning.to_string(), message);
    assert!(expected.iter().all(|part| message.contains(part)), "`{message}` lacks one of {expected:?}");
    assert!(!kernels.iter().any(|name| name.starts_with("attention_")), "{kernels:?}");
}

#[track_caller]
fn assert_settings_refused(target: &Target, attention: Attention, expected: &[&str]) {
    assert_refused(target, &target.forced(attention), [SHAPE; 3].map(|shape| tensor(target, shape)), expected);
}

fn shapes(target: &Target) {
    let cases: [([[usize; 4]; 3], &[&str]); 9] = [
        ([SHAPE, [3, 4, 5, 16], SHAPE], &["batch sizes of q and k", "[3, 4, 5, 16]"]),
        ([SHAPE, SHAPE, [1, 4, 5, 16]], &["batch sizes of k and v", "[1, 4, 5, 16]"]),
        ([SHAPE, SHAPE, [2, 2, 5, 16]], &["head counts of k and v"]),
        ([SHAPE, [2, 4, 6, 16], SHAPE], &["lengths of k and v", "pass q as"]),
        ([[2, 4, 5, 8], SHAPE, SHAPE], &["head sizes of q and k"]),
        ([SHAPE, [2, 3, 5, 16], [2, 3, 5, 16]], &["4 query heads", "3 key heads", "divides 4"]),
        ([SHAPE, [2, 0, 5, 16], [2, 0, 5, 16]], &["0 key heads"]),
        ([SHAPE, SHAPE, [2, 4, 5, 0]], &["head size of v is 0"]),
        ([[0, 4, 1 << 30, 16], [0, 4, 5, 16], [0, 4, 5, 16]], &["number of queries is 1073741824", "split"]),
    ];
    for (shapes, expected) in cases {
        assert_refused(target, &target.forced(Attention::new()), shapes.map(|shape| tensor(target, shape)), expected);
    }
}

fn dtypes(target: &Target) {
    let inputs = [DType::F16, DType::BF16, DType::F32].map(|dtype| Tensor::empty(SHAPE, (&target.device, dtype)));
    assert_refused(target, &target.forced(Attention::new()), inputs, &["q is F16, k is BF16 and v is F32", "cast"]);
}

fn scales_and_softcaps(target: &Target) {
    for (scale, text) in [(f64::NAN, "NaN"), (f64::NEG_INFINITY, "-inf"), (1e300, "1e300")] {
        assert_settings_refused(target, Attention::new().scale(scale), &["scale", text, "finite"]);
    }
    for cap in [0.0, -1.0, f64::NAN, f64::INFINITY, 1e-300] {
        assert_settings_refused(target, Attention::new().score(Score::softcap(cap)), &["softcap", "positive"]);
    }
}

fn dropouts_and_limits(target: &Target) {
    for (probability, text) in [(-0.1, "-0.1"), (1.5, "1.5"), (f64::NAN, "NaN")] {
        assert_settings_refused(target, Attention::new().dropout(probability), &["dropout", text, "from 0 to 1"]);
    }
    assert_settings_refused(target, Attention::new().shared_memory_limit(99), &["99 bytes", "16384 or more"]);
}

fn tensors_of_built_in_rules(target: &Target) {
    let device = &target.device;
    let masked = |mask| Attention::new().mask(mask);
    let cases: [(Attention, &[&str]); 7] = [
        (Attention::new().bias(tensor(target, [2, 4, 5, 6])), &["`bias`", "[2, 4, 5, 6]", "[2, 4, 5, 5]"]),
        (Attention::new().sinks(Tensor::empty([2], device)), &["`sinks`", "[2]", "[4]"]),
        (Attention::new().score(Score::alibi(Tensor::empty([8], device))), &["alibi", "[8]", "[4]"]),
        (masked(Mask::hide(bools(&[false; 3], [3, 1, 1, 1], device))), &["Mask::hide", "[3, 1, 1, 1]"]),
        (masked(!Mask::documents(ints(&[0; 8], [2, 4], device))), &["Mask::documents", "[2, 4]", "[2, 5]"]),
        (masked(Mask::documents(ints(&[0; 2], [2, 1], device))), &["Mask::documents", "[2, 1]"]),
        (masked(Mask::causal() | Mask::key_lengths(ints(&[0; 3], [3], device))), &["Mask::key_lengths", "[3]", "[2]"]),
    ];
    for (attention, expected) in cases {
        assert_settings_refused(target, attention, expected);
    }
    let inputs = [[2, 4, 6, 16], SHAPE, SHAPE].map(|shape| tensor(target, shape));
    assert_refused(target, &masked(Mask::documents(ints(&[0; 5], [1, 5], device))), inputs, &["6 queries and 5 keys"]);
}

fn rules_that_cannot_compile(target: &Target) {
    let table = |shape: [usize; 2]| lookup(Tensor::<2>::empty(shape, &target.device));
    let mut leaked = None;
    let _ = Mask::keep(|at| leaked.insert(at.q + 1).gt(0));
    let mut index = None;
    let cases: [(Score, &[&str]); 11] = [
        (Score::from_fn(|score, _| sum(4097, |_| score)), &["4097 terms in one sum", "4096"]),
        (Score::from_fn(|score, _| sum(2, |i| sum(2, |j| score * (i + j).float()))), &["`sum` inside a `sum`"]),
        (
            Score::from_fn(|score, _| sum(2, |i| index.insert(i).float()) + score * index.unwrap().float()),
            &["outside its closure"],
        ),
        (
            Score::from_fn(|score, _| sum(2, |i| index.insert(i).float()) + sum(3, |_| score * index.unwrap().float())),
            &["outside its closure"],
        ),
        (Score::from_fn(|score, at| score + table([4, 9]).at(at.head)), &["[4, 9]", "1 indices", "pass 2"]),
        (Score::from_fn(|score, at| score + table([4, 0]).at((at.head, 0))), &["[4, 0]", "no element"]),
        (
            Score::from_fn(|score, _| (0..17).fold(score, |sum, _| sum + table([1, 1]).at((0, 0)))),
            &["17 tensors", "16"],
        ),
        (Score::from_fn(|score, _| (0..257).fold(score, |sum, _| sum + param(0.5))), &["257 `param` values", "256"]),
        (Score::from_fn(|score, _| (0..1100).fold(score, |sum, _| sum.sin())), &["operations", "1024"]),
        (Score::from_fn(|score, at| score + (at.q + (1i64 << 40)).float()), &["1099511627776", "i32"]),
        (Score::from_fn(|score, _| score + leaked.unwrap().float()), &["outside its closure"]),
    ];
    for (score, expected) in cases {
        assert_settings_refused(target, Attention::new().score(score), expected);
    }
}

fn devices(target: &Target) {
    let (own, elsewhere) = (|| tensor(target, SHAPE), Tensor::<4>::empty(SHAPE, (&Device::flex(), DType::F16)));
    assert_refused(target, &Attention::new(), [own(), elsewhere.clone(), own()], &["k is on Flex", "to_device"]);
    let table = lookup(elsewhere);
    let rule = Score::from_fn(|score, _| score + table.at([0; 4]));
    assert_settings_refused(target, Attention::new().score(rule), &["a tensor that a rule captures is on Flex"]);

    let checkpointed = Tensor::empty(SHAPE, (&target.device.clone().gradient_checkpointing(), DType::F16));
    assert_refused(target, &Attention::new(), [own(), own(), checkpointed], &["v and q", "checkpointing"]);
}

fn forced_engine_on_f32(target: &Target) {
    let x = Tensor::<4>::empty(SHAPE, (&target.device, DType::F32));
    let hopper = Attention::new().engine(Engine::Hopper);
    assert!(matches!(hopper.plan(&x, &x, &x), Err(AttentionError::EngineUnfit { engine: Engine::Hopper, .. })));
    let exact = Attention::new().precision(Precision::Exact).engine(Engine::Ampere);
    assert!(matches!(exact.plan(&x, &x, &x), Err(AttentionError::EngineUnfit { engine: Engine::Ampere, .. })));
}

fn forced_engine_that_does_not_fit(target: &Target) {
    let (forced, inputs) = (target.forced(Attention::new()), |size| [(); 3].map(|()| tensor(target, [1, 1, 5, size])));
    assert_refused(target, &forced, inputs(584), &["up to 576, not 584", "leave out `engine`"]);
    assert_refused(target, &forced.shared_memory_limit(16 << 10), inputs(256), &["shared memory", "offered 16384"]);
}

fn panics_carry_the_message(target: &Target) {
    let (x, attention) = (|| tensor(target, SHAPE), Attention::new().scale(f64::NAN));
    let expected = attention.try_forward(x(), x(), x()).unwrap_err().to_string();
    assert!(panic_message(|| attention.forward(x(), x(), x())).contains(&expected));
    assert!(panic_message(|| attention.forward_with_lse(x(), x(), x())).contains(&expected));
    assert!(panic_message(|| attention.reference(x(), x(), x())).contains(&expected));
}

fn parts_that_do_not_merge(target: &Target) {
    let part = |queries| (tensor(target, [1, 1, queries, 8]), Tensor::<3>::empty([1, 1, queries], &target.device));
    assert!(panic_message(|| merge([])).contains("no parts"));
    assert!(panic_message(|| merge([part(5), part(1)])).contains("part 1"));
    let pack = |tokens| (Tensor::<3>::empty([tokens, 2, 8], &target.device), Tensor::empty([5, 2], &target.device));
    assert!(panic_message(|| merge_packed([pack(5), pack(4)])).contains("[4, 2, 8]"));
}

fn rule_after_a_panic_in_another(target: &Target) {
    panic_message(|| Mask::keep(|_| panic!("in a closure")));
    let sparsity = Mask::keep(|at| at.kv.lt(param(1))).sparsity([1, 1, 4, 4], &target.device).unwrap();
    assert_eq!(sparsity.visible(), 0.25);
}

fn engine_without_cubecl_is_reported(target: &Target) {
    let x = Tensor::<4>::ones([1, 1, 4, 8], &target.device);
    let attend = |attention: Attention| drop(attention.forward(x.clone(), x.clone(), x.clone()));
    assert_eq!(warnings(|| attend(Attention::new())), [""; 0]);
    let heard = warnings(|| (0..2).for_each(|_| attend(Attention::new().engine(Engine::Ampere))));
    assert!(matches!(&heard[..], [only] if only.contains("not on the Ampere engine")), "{heard:?}");
}
