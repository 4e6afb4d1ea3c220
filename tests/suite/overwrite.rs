//! Writing into a tensor's own memory.

use crate::{
    harness::{Array, Case, Meaning, Target, assert_equal, launched},
    masks::ints,
};
use burn::tensor::{DType, Int, Tensor};
use burn_flash_attention::{Attention, Mask, Packing, Score, overwrite};

tests! {
    Portable: clones_and_views_see_the_new_values, queued_work_sees_the_old_values, masks_are_not_stale,
        only_what_was_built_from_it_is_outdated, refusals;
    Host: needs_shared_memory;
}

/// Rows of five are padded in memory on a GPU.
fn clones_and_views_see_the_new_values(target: &Target) {
    let device = target.plain_device();
    for dtype in [DType::F32, DType::BF16] {
        let [old, new] = [1, 2].map(|seed| Array::random(&[5, 5], seed).rounded(dtype));
        let tensor = old.tensor::<2>(&device, dtype);
        let clone = tensor.clone();
        overwrite(&tensor, new.tensor(&device, dtype)).unwrap();
        assert_equal(&Array::of(clone.clone()), &new);
        overwrite(&tensor, clone.clone().transpose()).unwrap();
        assert_equal(&Array::of(clone.transpose()), &new);
    }
}

fn queued_work_sees_the_old_values(target: &Target) {
    let tensor = Tensor::<1>::zeros([40], &target.plain_device());
    let before = tensor.clone() + 1.0;
    overwrite(&tensor, before.clone() * 5.0).unwrap();
    assert_equal(&Array::of(tensor + 1.0), &Array::full(&[40], 6.0));
    assert_equal(&Array::of(before), &Array::full(&[40], 1.0));
}

fn masks_are_not_stale(target: &Target) {
    let documents =
        |length: i32| ints(&(0..200).map(|token| token / length).collect::<Vec<_>>(), [1, 200], &target.device);
    let ids = documents(1);
    let attention = Attention::new().mask(Mask::documents(ids.clone()));
    for length in [64, 150] {
        overwrite(&ids, documents(length)).unwrap();
        Case::new([1, 1, 200, 64], DType::F16).verify(
            target,
            &attention,
            &Meaning::keeping(|at| at.q / length == at.kv / length),
        );
    }
}

fn only_what_was_built_from_it_is_outdated(target: &Target) {
    let device = target.plain_device();
    let ids = ints(&(0..200).map(|token| token / 70).collect::<Vec<_>>(), [1, 200], &device);
    let (offsets, unrelated) = (ints(&[0, 90, 200], [3], &device), ints(&[1, 2], [2], &device));
    let (slopes, x) =
        (Tensor::<1>::from_data([0.5], &device), Array::random(&[200, 1, 8], 1).tensor::<3>(&device, DType::F32));
    let attention = Attention::new().mask(Mask::documents(ids.clone())).score(Score::alibi(slopes.clone()));
    let (attention, packing) = (target.forced(attention), Packing::offsets(offsets.clone()));
    let built = || {
        let batch = x.clone().reshape([1, 1, 200, 8]);
        let (_, mut kernels) = launched(target, || {
            let dense = attention.forward(batch.clone(), batch.clone(), batch);
            (dense, attention.forward_packed(x.clone(), x.clone(), x.clone(), &packing))
        });
        kernels.retain(|name| name.starts_with("attention_") && !name.ends_with("_forward"));
        kernels.into_iter().map(|name| &name["attention_".len()..]).collect::<Vec<_>>()
    };
    let rewrite = |tensor: &Tensor<1, Int>| overwrite(tensor, tensor.clone() + 0).unwrap();
    assert_eq!(built(), ["classify_cells", "list_tiles", "schedule", "list_packed_tiles"]);
    rewrite(&unrelated);
    overwrite(&slopes, slopes.clone() * 2.0).unwrap();
    assert_eq!(built(), [""; 0]);
    rewrite(&offsets);
    assert_eq!(built(), ["schedule", "list_packed_tiles"]);
    rewrite(&ids.clone().reshape([200]));
    assert_eq!(built(), ["classify_cells", "list_tiles", "list_packed_tiles"]);
    assert_eq!(built(), [""; 0]);
}

fn refusals(target: &Target) {
    let device = target.plain_device();
    let floats = |shape: [usize; 2]| Array::full(&shape, 1.0).tensor::<2>(&device, DType::F32);
    let refused = [
        (floats([2, 3]), floats([3, 2]), "it is F32 [2, 3] and the new values are F32 [3, 2]"),
        (floats([2, 3]), floats([2, 3]).cast(DType::F16), "the new values are F16"),
        (floats([1, 3]).expand([2, 3]), floats([2, 3]), "its elements share memory"),
        (floats([2, 3]), Tensor::zeros([2, 3], &Target::reference().plain_device()), "move it with `to_device`"),
    ];
    for (tensor, values, expected) in refused {
        let message = overwrite(&tensor, values).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

fn needs_shared_memory(target: &Target) {
    let tensor = Tensor::<1>::zeros([2], &target.device);
    assert!(overwrite(&tensor, tensor.ones_like()).unwrap_err().to_string().contains("only a CubeCL device"));
}
