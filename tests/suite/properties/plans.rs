//! Plans are pure functions of a problem and a card, so any card can be tried without a driver.

use super::check;
use crate::harness::{Target, client};
use burn_flash_attention::{Engine, Precision};
use burn_flash_attention_kernels::{
    Arrangement, Band, Inputs, MAX_LENGTH, Outline, Problem, Sequences,
    plan::{Hardware, HopperSupport, Lack, Needs, Plan},
    rule::Rule,
};
use cubecl::ir::{DeviceProperties, ElemType, FloatKind};
use proptest::{prelude::*, sample::select};
use std::{cell::Cell, collections::HashSet};

tests! {
    Host: plan_fits_its_card, inference_needs_no_room_for_backward, lengths_make_few_plans, band_keeps_its_diagonals;
    Portable: what_a_device_lacks_is_named;
}

const F32: ElemType = ElemType::Float(FloatKind::F32);

const SMALL: Problem = Problem {
    arrangement: Arrangement::Dense,
    is_paged: false,
    has_window: false,
    has_fp8_cache: false,
    batch: 1,
    heads: 1,
    key_heads: 1,
    queries: 8,
    longest_queries: 8,
    keys: 8,
    head_size: 8,
    value_size: 8,
    dtype: F32,
    scale: 1.0,
    position_offsets: None,
    band: Band::ALL,
    precision: Precision::Tf32,
    bias: None,
    survivor_scale: 1.0,
    has_backward: true,
    is_deterministic: false,
    is_batch_invariant: false,
};

fn problems() -> impl Strategy<Value = Problem> {
    let arrangements = prop_oneof![
        Just(Arrangement::Dense),
        (0..500usize).prop_map(Arrangement::Packed),
        (0..500usize).prop_map(Arrangement::Cached)
    ];
    let kinds = select(&[FloatKind::BF16, FloatKind::F16, FloatKind::F32, FloatKind::F64][..]);
    let precisions = select(&[Precision::Tf32, Precision::Exact, Precision::Bf16, Precision::F16][..]);
    let sizes = (1..300usize, 1..300usize, 1..9usize, 1..65usize, 0..MAX_LENGTH / 512);
    (arrangements, kinds, precisions, sizes, any::<bool>()).prop_map(
        |(arrangement, kind, precision, (head_size, value_size, key_heads, group, queries), is_deterministic)| {
            Problem {
                arrangement,
                heads: key_heads * group,
                key_heads,
                queries: queries >> (head_size % 20),
                longest_queries: queries >> (head_size % 20),
                keys: 1 + (queries >> (value_size % 20)),
                head_size,
                value_size,
                dtype: ElemType::Float(kind),
                precision,
                is_deterministic,
                ..SMALL
            }
        },
    )
}

fn cards() -> impl Strategy<Value = Hardware> {
    (select(&[None, Some(80), Some(89), Some(90), Some(120)][..]), 16..228usize, 1..200usize).prop_map(
        |(capability, kib, multiprocessors)| Hardware {
            capability,
            card_capability: capability,
            hopper: if capability == Some(90) { HopperSupport::Full } else { HopperSupport::None },
            is_nvrtc: true,
            has_exact_sums: true,
            is_cpu: false,
            shared_memory: kib << 10,
            max_units: 1024,
            multiprocessors,
        },
    )
}

/// Tensor cores are chosen whenever they can be forced. An RTX card has room for any head up to 576.
fn plan_fits_its_card(_: &Target) {
    check(5000, (problems(), cards()), |(problem, card)| {
        let plan = Plan::fastest(&problem, &Rule::default(), &card);
        prop_assert!(plan.shared_memory() <= card.shared_memory, "{plan}");
        let fits = |&engine: &Engine| Plan::forced(&problem, &Rule::default(), &card, engine).is_ok();
        prop_assert_eq!(
            plan.engine() != Engine::Portable,
            [Engine::Hopper, Engine::Ampere].iter().any(fits),
            "{}",
            plan
        );
        let is_exact = problem.dtype.size() == 8 || (problem.dtype == F32 && problem.precision == Precision::Exact);
        let is_wide = problem.head_size.max(problem.value_size) > 576;
        if card.shared_memory >= 99 << 10 {
            prop_assert_eq!(
                plan.engine() == Engine::Portable,
                is_exact || is_wide || card.capability.is_none(),
                "{}",
                plan
            );
        }
        Ok(())
    });
}

/// Where training has tensor cores, inference has them too, and it keeps them on some cards that are too small to train.
fn inference_needs_no_room_for_backward(_: &Target) {
    let kept = Cell::new(0);
    check(5000, (problems(), cards()), |(problem, card)| {
        let [training, inference] = [true, false]
            .map(|has_backward| Plan::fastest(&Problem { has_backward, ..problem }, &Rule::default(), &card));
        prop_assert!(inference.shared_memory() <= card.shared_memory, "{inference}");
        let [trains, infers] = [training, inference].map(|plan| plan.engine() != Engine::Portable);
        prop_assert!(infers || !trains);
        kept.set(kept.get() + usize::from(infers && !trains));
        Ok(())
    });
    assert!(kept.get() > 0);
}

/// Each plan has kernels to compile, so a model that meets every length must soon have met every plan.
fn lengths_make_few_plans(_: &Target) {
    check(100, (problems(), cards()), |(problem, card)| {
        let plans = (1..300).chain((300..MAX_LENGTH / 512).step_by(7919)).map(|length| {
            let sized = Problem { queries: length, longest_queries: length, keys: length, ..problem };
            Plan::fastest(&sized, &Rule::default(), &card).to_string()
        });
        let plans: HashSet<_> = plans.collect();
        prop_assert!(plans.len() <= 16, "{plans:#?}");
        Ok(())
    });
}

/// Bounds of any size are clamped, and never overflow.
fn band_keeps_its_diagonals(_: &Target) {
    let bound = || prop_oneof![-40..40i64, any::<i64>()];
    let length = || prop_oneof![1..40usize, MAX_LENGTH - 40..=MAX_LENGTH];
    let places = any::<[prop::sample::Index; 2]>();
    check(
        5000,
        ([bound(), bound(), bound()], [length(), length()], places),
        |(bounds, [queries, keys], [query, key])| {
            let (lowest, highest) = Band::new(bounds[0], bounds[1], bounds[2]).bounds(queries, keys);
            let diagonal = key.index(keys) as i64 - query.index(queries) as i64;
            let is_kept =
                (bounds[0]..=bounds[1]).contains(&(diagonal - keys as i64 + queries as i64)) && diagonal <= bounds[2];
            prop_assert_eq!((i64::from(lowest)..=i64::from(highest)).contains(&diagonal), is_kept);
            Ok(())
        },
    );
}

/// This device, as if it had only what WebGPU promises.
fn what_a_device_lacks_is_named(target: &Target) {
    let client = client(target);
    let (hardware, mut device): (_, DeviceProperties) = (Hardware::of(&client).unwrap(), client.properties().clone());
    device.features.types.elem.retain(|&dtype, _| dtype == F32);
    device.features.types.atomic.clear();
    device.features.types.address.clear();
    device.hardware.max_bindings = 12;
    let lack = |shape: [usize; 4], dtype: ElemType, captures: usize, learned: Option<&[usize]>| {
        let (x, capture) = (Outline { shape: shape.into(), dtype }, Outline { shape: [9].into(), dtype: F32 });
        let inputs = Inputs {
            scales: None,
            prefixes: None,
            q: x.clone(),
            k: x.clone(),
            v: x,
            captures: vec![capture; captures],
            sequences: Sequences::Dense,
        };
        Needs { problem: &SMALL, rule: &Rule::default(), inputs: &inputs, learned }.check(&device, &hardware).err()
    };
    let (shape, bf16) = ([1, 1, 8, 8], ElemType::Float(FloatKind::BF16));
    assert_eq!(lack(shape, F32, 1, Some(&[])), None);
    assert_eq!(lack(shape, bf16, 0, None), Some(Lack::Type(bf16)));
    assert_eq!(lack(shape, F32, 1, Some(&[0])), Some(Lack::FloatAtomics(F32)));
    assert_eq!(lack([1, 1, 1 << 28, 8], F32, 0, None), Some(Lack::WideAddresses(1 << 31)));
    assert_eq!(lack(shape, F32, 6, None), Some(Lack::Bindings { needed: 13, offered: 12 }));
}
