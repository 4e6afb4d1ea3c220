//! Masks from lists of blocks that a model picks.

use crate::harness::{Array, Case, Meaning, Pack, Stored, Target, as_batch, as_pack, assert_equal, vector};
use burn::tensor::{DType, Device, Int, Tensor, capture};
use burn_flash_attention::{Attention, Mask, overwrite};

tests! {
    All: blocks_of_a_batch, blocks_of_a_pack, blocks_of_a_cache, no_picks_hide_everything, blocks_that_are_refused;
    Engines: blocks_that_are_not_picked_are_not_read, blocks_picked_anew_in_a_graph;
}

const PICKS: usize = 3;

/// Some are unused, some come twice, and some lie past the keys.
fn pick([batch, head, block, number]: [usize; 4]) -> i64 {
    ((batch * 5 + head * 3 + block * 2 + number * number * 4) % 8) as i64 - 1
}

fn picks(sizes: [usize; 3], device: &Device) -> Tensor<4, Int> {
    let shape = [sizes[0], sizes[1], sizes[2], PICKS];
    let values = Array::from_fn(shape, |place| pick(place) as f64).values;
    vector(values.into_iter().map(|value| value as i64), DType::I32, device).reshape(shape)
}

fn meaning(sizes: [usize; 3], size: usize) -> Meaning<'static> {
    Meaning::keeping(move |at| {
        let [batch, head] = [(at.batch, sizes[0]), (at.head, sizes[1])].map(|(place, len)| place as usize % len);
        (0..PICKS).any(|number| pick([batch, head, at.q as usize / size, number]) == i64::from(at.kv) / size as i64)
    })
}

fn blocks_of_a_batch(target: &Target) {
    for (sizes, size) in [([2, 2, 3], 64), ([1, 1, 4], 48)] {
        let attention = Attention::new().mask(Mask::blocks(picks(sizes, &target.device), size));
        Case::cross([2, 2, 150, 16], [1, 300, 16], target.dtype()).verify(target, &attention, &meaning(sizes, size));
    }
}

fn blocks_of_a_pack(target: &Target) {
    let (pack, sizes) = (Pack::of(&[70, 270, 9]).between(3, 2), [3, 2, 5]);
    let attention = Attention::new().mask(Mask::blocks(picks(sizes, &target.device), 64));
    pack.case([2, 1], 16, target.dtype()).verify_packed(target, &pack, &attention, meaning(sizes, 64));
}

fn blocks_of_a_cache(target: &Target) {
    let (device, sizes) = (target.plain_device(), [3, 4, 1]);
    for queries in [[1, 1, 1], [70, 1, 2]] {
        let pack = Pack::cross(&queries, &[1500, 300, 1100]);
        let case = pack.case([4, 2], 16, target.dtype());
        let keys = Stored::paged(&case, &pack, 16).keys_of(&pack, case.dtype, &device);
        let attention = target.forced(Attention::new().mask(Mask::blocks(picks(sizes, &device), 256)));
        let results = attention.forward_cached_with_lse(as_pack(case.q.tensor(&device, case.dtype)), &keys);
        case.assert_outputs_meet(target, as_batch(results), &meaning(sizes, 256).within(&pack));
    }
}

fn no_picks_hide_everything(target: &Target) {
    let x = Tensor::<4>::ones([1, 1, 100, 16], (&target.device, target.dtype()));
    let attend = |blocks: usize| {
        let mask = Mask::blocks(Tensor::<2, Int>::empty([blocks, 0], &target.device), 64);
        target.forced(Attention::new().mask(mask)).try_forward(x.clone(), x.clone(), x.clone())
    };
    assert_equal(&Array::of(attend(2).unwrap()), &Array::full(&[1, 1, 100, 16], 0.0));
    assert!(attend(3).unwrap_err().to_string().contains("`Mask::blocks`"));
}

fn blocks_that_are_refused(target: &Target) {
    let x = Tensor::<4>::ones([2, 2, 100, 16], (&target.device, target.dtype()));
    for (sizes, size, expected) in [([2, 2, 4], 0, "size"), ([2, 2, 3], 32, "indices"), ([2, 3, 4], 32, "indices")] {
        let attention = target.forced(Attention::new().mask(Mask::blocks(picks(sizes, &target.device), size)));
        let message = attention.try_forward(x.clone(), x.clone(), x.clone()).unwrap_err().to_string();
        assert!(message.contains("`Mask::blocks`") && message.contains(expected), "{message}");
    }
}

/// A tile that was visited and masked would turn its NaN values into NaN results.
fn blocks_that_are_not_picked_are_not_read(target: &Target) {
    let mut case = Case::cross([1, 1, 70, 16], [1, 1280, 16], DType::F16);
    case.v.part_mut(&[0, 0])[256 * 16..1024 * 16].fill(f64::NAN);
    let picks = Tensor::<2, Int>::from_data([[4, 0]], &target.device);
    let meaning = Meaning::keeping(|at| [0, 4].contains(&(at.kv / 256)));
    case.verify(target, &Attention::new().mask(Mask::blocks(picks, 256)), &meaning);
}

fn blocks_picked_anew_in_a_graph(target: &Target) {
    let device = target.plain_device();
    let x = Array::random(&[1, 2, 300, 16], 1).tensor::<4>(&device, DType::F16);
    let picks = |blocks: [i32; 3]| Tensor::<2, Int>::from_data(blocks.map(|block| [block]), &device);
    let attention = |picks| target.forced(Attention::new().mask(Mask::blocks(picks, 128)));
    let layers = |attention: &Attention| (0..2).fold(x.clone(), |x, _| attention.forward(x.clone(), x.clone(), x));
    let held = picks([0, 1, 2]);
    let recorded = attention(held.clone());
    let mut graph = capture(&device, || layers(&recorded));
    for blocks in [[2, 0, -1], [1, 1, 0]] {
        overwrite(&held, picks(blocks)).unwrap();
        // SAFETY: the tensors that the graph reads are alive, and nothing else uses the device.
        let replayed = Array::of(unsafe { graph.replay() }.clone());
        assert_equal(&replayed, &Array::of(layers(&attention(picks(blocks)))));
    }
}
