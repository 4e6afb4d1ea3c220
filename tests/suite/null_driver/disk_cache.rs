//! Compiled kernels that outlive their process.

use super::{child, first_calls::compiled, output_of, toolkit_12, trial};
use libtest_mimic::Trial;
use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::SystemTime,
};

const VARIABLE: &str = "FLASH_ATTENTION_KERNEL_CACHE";

/// A process that needs one kernel.
fn user(folder: &Path) -> Command {
    let mut command = child(89, "first inference");
    command.env(VARIABLE, folder);
    command
}

fn compilations(command: &mut Command) -> usize {
    compiled(&output_of(command)[1]).len()
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect();
    files.sort();
    files
}

fn is_on_by_default_and_can_be_turned_off(home: &Path) {
    let at_home = || {
        let mut command = user(home);
        command.env_remove(VARIABLE).env("XDG_CACHE_HOME", home);
        command
    };
    assert_eq!(compilations(at_home().env(VARIABLE, "off").current_dir(home)), 1);
    assert!(files(home).is_empty());
    assert_eq!([(); 2].map(|()| compilations(&mut at_home())), [1, 0]);
    assert_eq!(files(&home.join("burn-flash-attention/kernels")).len(), 1);
    assert_eq!(compilations(at_home().env(VARIABLE, "off")), 1);
}

fn tells_cards_compilers_and_kernels_apart(folder: &Path) {
    assert_eq!(compilations(&mut user(folder)), 1);
    let changes = [
        ("NULL_CUDA_CAPABILITY", "86".into()),
        ("CUDA_PATH", toolkit_12()),
        ("FLASH_ATTENTION_COMPUTE_80", "1".into()),
    ];
    for (name, value) in changes {
        assert_eq!([(); 2].map(|()| compilations(user(folder).env(name, &value))), [1, 0], "with {name}");
    }
    // The first of these has a schedule to make and counters to clear as well.
    let decode = |rule: &str| compilations(child(89, &format!("decode {rule} {rule}")).env(VARIABLE, folder));
    assert_eq!(["causal", "softcap", "softcap"].map(decode), [3, 1, 0]);
}

fn damaged_entry_costs_a_compile(folder: &Path) {
    compilations(user(folder).env("NULL_CUDA_CAPABILITY", "86"));
    let [other] = &files(folder)[..] else { panic!("one kernel is one file") };
    let of_another_card = fs::read(other).unwrap();
    fs::remove_file(other).unwrap();
    compilations(&mut user(folder));
    let entry = &files(folder)[0];
    let whole = fs::read(entry).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for damaged in [&[], &whole[..whole.len() - 1], &flipped, &of_another_card] {
        fs::write(entry, damaged).unwrap();
        assert_eq!(compilations(&mut user(folder)), 1);
    }
    assert_eq!(compilations(&mut user(folder)), 0, "the entry was not mended");
}

/// Permissions would not stop root, so the folder lies under a file.
fn unwritable_folder_costs_a_compile(folder: &Path) {
    fs::write(folder.join("file"), "").unwrap();
    let [_, errors] = output_of(&mut user(&folder.join("file/kernels")));
    assert_eq!(compiled(&errors).len(), 1);
    assert!(errors.contains("cannot be kept in"), "{errors}");
}

fn evicts_what_was_used_longest_ago(folder: &Path) {
    compilations(&mut user(folder));
    let used = files(folder).remove(0);
    let [stale, foreign] = ["stale.attention-kernel", "notes.txt"].map(|name| folder.join(name));
    for path in [&stale, &foreign] {
        fs::write(path, vec![0; (1 << 20) - 100]).unwrap();
    }
    // It is the oldest, until it is used again.
    File::options().write(true).open(&used).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(compilations(&mut user(folder)), 0);
    compilations(user(folder).env("NULL_CUDA_CAPABILITY", "86").env("FLASH_ATTENTION_KERNEL_CACHE_MIB", "1"));
    assert_eq!([&used, &stale, &foreign].map(|path| path.exists()), [true, false, true]);
    assert_eq!(files(folder).len(), 3);
}

fn is_shared_by_processes(folder: &Path) {
    thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(|| compilations(&mut user(folder))))));
    assert_eq!((files(folder).len(), compilations(&mut user(folder))), (1, 0));
}

pub fn trials() -> Vec<Trial> {
    macro_rules! in_new_folders {
        ($($test:ident),+) => {
            vec![$(trial(concat!("disk_cache::", stringify!($test)), || $test(tempfile::tempdir().unwrap().path()))),+]
        };
    }
    in_new_folders![
        is_on_by_default_and_can_be_turned_off,
        tells_cards_compilers_and_kernels_apart,
        damaged_entry_costs_a_compile,
        unwritable_folder_costs_a_compile,
        evicts_what_was_used_longest_ago,
        is_shared_by_processes
    ]
}
