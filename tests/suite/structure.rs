//! The files and folders of the kernels' crate import each other in no circle, and the scripts name tests that exist.

use crate::harness::Target;
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

tests! {
    Host: folders_import_only_from_those_before, imports_make_no_circle, scripts_name_tests_that_exist;
}

const FOLDERS: [&str; 12] = [
    "problem",
    "launch",
    "rule",
    "tile",
    "geometry",
    "schedule",
    "algorithm",
    "block_mask",
    "engine",
    "call",
    "in_place",
    "layer",
];

type Module = Vec<String>;

/// The code of each file under `folder`, apart from the indexes, which only name their children.
fn read(folder: &Path, module: &[String], into: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let own = [module, &[name]].concat();
        if path.is_dir() {
            read(&path, &own, into);
        } else if !path.ends_with("mod.rs") && !path.ends_with("lib.rs") {
            let text = fs::read_to_string(path).unwrap();
            into.insert(own, text.lines().filter(|line| !line.trim().starts_with("//")).collect::<Vec<_>>().join(" "));
        }
    }
}

/// The paths of a `use` tree that is written without spaces.
fn paths(tree: &str, root: &[String]) -> Vec<Module> {
    let (mut found, mut open, mut path) = (Vec::new(), Vec::new(), root.to_vec());
    for piece in tree.replace("::", ":").split_inclusive([':', '{', '}', ',']) {
        let name = piece.trim_end_matches([':', '{', '}', ',']);
        path.extend((!name.is_empty()).then(|| name.to_owned()));
        if piece.ends_with('{') {
            open.push(path.len());
        } else if !piece.ends_with(':') {
            found.extend((!name.is_empty()).then(|| path.clone()));
            if piece.ends_with('}') {
                open.pop();
            }
            path.truncate(open.last().copied().unwrap_or(0));
        }
    }
    found
}

/// Each import, as the two siblings, files or folders, that hold its two ends.
fn imports() -> BTreeSet<(Module, Module)> {
    let mut files = BTreeMap::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("cube_kernels/src"), &[], &mut files);
    let mut edges = BTreeSet::new();
    for (file, code) in &files {
        for (prefix, root) in [("use crate::", &[][..]), ("use super::", &file[..file.len() - 1])] {
            let trees = code.split(prefix).skip(1).map(|rest| rest.split(';').next().unwrap().replace(' ', ""));
            for path in trees.flat_map(|tree| paths(&tree, root)) {
                let depth = file.iter().zip(&path).take_while(|(a, b)| a == b).count();
                let to = path[..=depth].to_vec();
                assert!(
                    files.keys().any(|other| other.starts_with(&to)),
                    "{file:?} imports {path:?} through its own index"
                );
                edges.insert((file[..=depth].to_vec(), to));
            }
        }
    }
    assert!(edges.len() > 100, "the imports were not found");
    edges
}

fn folders_import_only_from_those_before(_: &Target) {
    let rank = |module: &Module| FOLDERS.iter().position(|&folder| folder == module[0]).expect("a known folder");
    for (from, to) in imports() {
        assert!(rank(&to) <= rank(&from), "{from:?} imports from {to:?}");
    }
}

fn imports_make_no_circle(_: &Target) {
    let mut edges = imports();
    // An import of something that imports nothing is in no circle.
    while let Some(last) = edges.iter().find(|(_, to)| edges.iter().all(|(from, _)| from != to)).cloned() {
        edges.remove(&last);
    }
    assert!(edges.is_empty(), "these lead into a circle: {edges:?}");
}

/// A filter that matches nothing would pass.
fn scripts_name_tests_that_exist(_: &Target) {
    let names: Vec<String> = crate::trials().iter().map(|trial| trial.name().into()).collect();
    let (_, rest) = include_str!("../../scripts/gpu-checks.sh").split_once("sanitized_cases=(").unwrap();
    let (sanitized, _) = rest.split_once(')').unwrap();
    let words = [sanitized, include_str!("../../scripts/wgpu-tests.txt")].map(|text| text.split(['"', ',', '\n']));
    for filter in words.into_iter().flatten().filter(|word| word.contains("::")) {
        assert!(names.iter().any(|name| name.contains(filter)), "no test has `{filter}` in its name");
    }
}
