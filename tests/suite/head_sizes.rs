//! Head sizes of every kind, and the tiles that they get on a small card.

use crate::harness::{Case, Meaning, SMALL_CARD_BYTES, Target};
use burn::tensor::{
    DType::{self, BF16, F16, F32},
    Tensor,
};
use burn_flash_attention::{Attention, Engine, Mask, Score, lookup};

tests! {
    All: odd_sizes, sizes_that_are_not_whole_octets, value_size_of_its_own;
    Engines: small_shared_memory, rules_in_small_shared_memory;
    TensorCores: every_size_has_tensor_cores, wider_heads_stay_fused;
    Hopper: no_room_for_an_outbox;
    Portable: wide_heads;
}

fn causal() -> Attention {
    Attention::new().mask(Mask::causal())
}

fn odd_sizes(target: &Target) {
    for size in [40, 72, 80, 96] {
        for queries in [1, 77] {
            let case = Case::cross([1, 3, queries, size], [3, 77, size], F16);
            let [first, second] = [(); 2].map(|()| case.run(target, &Attention::new()));
            case.assert_meets(&first, &Meaning::full());
            first.assert_equal(&second);
        }
    }
}

fn verify_sizes(target: &Target, sizes: &[(usize, usize)], dtype: DType) {
    for &(size, value_size) in sizes {
        Case::cross([1, 2, 70, size], [1, 150, value_size], dtype).verify(target, &causal(), &Meaning::causal());
    }
}

fn sizes_that_are_not_whole_octets(target: &Target) {
    verify_sizes(target, &[(1, 1), (3, 5), (100, 67), (129, 70), (255, 250)], target.dtype());
    if target.engine == Some(Engine::Ampere) {
        verify_sizes(target, &[(1, 1), (36, 77)], F32);
    }
}

fn value_size_of_its_own(target: &Target) {
    verify_sizes(target, &[(192, 128), (32, 64), (64, 200), (128, 8)], BF16);
}

fn wide_heads(target: &Target) {
    verify_sizes(target, &[(300, 515), (512, 512)], F32);
}

fn every_size_has_tensor_cores(target: &Target) {
    for &dtype in target.dtypes() {
        for size in 1..=576 {
            let x = Tensor::<4>::empty([1, 1, 5, size], (&target.device, dtype)).require_grad();
            assert_eq!(target.forced(causal()).plan(&x, &x, &x).unwrap().engine(), target.engine);
        }
    }
}

fn wider_heads_stay_fused(target: &Target) {
    let x = Tensor::<4>::empty([1, 1, 5, 640], (&target.device, F16));
    let plan = causal().plan(&x, &x, &x).unwrap();
    assert_eq!(plan.engine(), Some(Engine::Portable));
    assert!(plan.to_string().contains("up to 576, not 640"), "{plan}");
}

/// The output is then stored plainly.
fn no_room_for_an_outbox(target: &Target) {
    let (x, limited) =
        (Tensor::<4>::empty([1, 2, 250, 128], (&target.device, BF16)), causal().shared_memory_limit(200 << 10));
    let bytes = |attention: &Attention| target.forced(attention.clone()).plan(&x, &x, &x).unwrap().shared_memory();
    assert!(bytes(&limited) <= 200 << 10 && bytes(&causal()) > 200 << 10, "the limit changes no kernel");
    Case::new([1, 2, 250, 128], BF16).verify(target, &limited, &Meaning::causal());
}

fn small_shared_memory(target: &Target) {
    let length = target.size(70, 256);
    let sizes = [(192, 128, BF16), (256, 256, BF16), (128, 128, F32), (256, 256, F32)];
    for (size, value_size, dtype) in sizes.into_iter().filter(|(.., dtype)| target.dtypes().contains(dtype)) {
        let case = Case::cross([1, 1, length, size], [1, length, value_size], dtype);
        let results = case.run_with(target, |_, [q, k, v]| {
            let (attention, whole) = (target.on_small_card(causal()), target.forced(causal()));
            let (small, large) = (attention.plan(&q, &k, &v).unwrap(), whole.plan(&q, &k, &v).unwrap());
            assert!(small.shared_memory() <= SMALL_CARD_BYTES.min(large.shared_memory()), "{small}");
            assert_eq!(small.engine() == Some(Engine::Portable), !target.has_tensor_cores(), "{small}");
            attention.forward_with_lse(q, k, v)
        });
        case.assert_meets(&results, &Meaning::causal());
    }
}

/// Tiles smaller than the cells of a mask's table, in both kinds of backward pass.
fn rules_in_small_shared_memory(target: &Target) {
    let [queries, keys] = target.size([40, 70], [150, 210]);
    let case = Case::cross([1, 2, queries, 256], [1, keys, 256], BF16).learning_random(&[2, 99]);
    let meaning = Meaning::keeping(|at| at.q / 30 != at.kv / 70)
        .scoring(|score, at, read| score + read.at(0, &[at.head, at.distance]));
    for is_deterministic in [false, true] {
        let results = case.run_with(target, |learned, [q, k, v]| {
            let table = lookup(learned.get::<2>(0));
            let attention = Attention::new()
                .mask(Mask::keep(|at| (at.q / 30).ne(at.kv / 70)))
                .score(Score::from_fn(|score, at| score + table.at((at.head, at.distance))));
            let attention = target.on_small_card(attention.deterministic(is_deterministic));
            let plan = attention.plan(&q, &k, &v).unwrap();
            let has_small_tiles =
                [" x 16", " x 32", "16 x ", "32 x "].iter().any(|side| plan.to_string().contains(side));
            assert!(plan.shared_memory() <= SMALL_CARD_BYTES && has_small_tiles == target.has_tensor_cores(), "{plan}");
            attention.forward_with_lse(q, k, v)
        });
        case.assert_meets(&results, &meaning);
    }
}
