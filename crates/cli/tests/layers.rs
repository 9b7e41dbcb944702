//! There is one way through each crate: no module imports one that imports it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

const CRATES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// The way of the evidence through `core`. Each may import only those before it.
const CORE: &[&str] = &[
    "text", "model", "view", "tables", "setting", "finding", "ledger", "causes", "report", "plan",
];

type Imports = BTreeMap<String, BTreeSet<String>>;

/// For each top-level module, the others that its code names, tests apart.
fn imports(source: &Path) -> Imports {
    let mut imports = Imports::new();
    for file in walkdir::WalkDir::new(source).into_iter().map(Result::unwrap) {
        let path = file.path().strip_prefix(source).unwrap().to_str().unwrap();
        let Some(path) = path.strip_suffix(".rs").filter(|path| !path.contains("tests")) else {
            continue;
        };
        let text = fs::read_to_string(file.path()).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let code = code.lines().filter(|line| !line.trim_start().starts_with("//"));
        let code = code.collect::<String>();
        let named = code.split("crate::").skip(1).flat_map(|rest| {
            let list = rest.strip_prefix('{').map(|list| list.split(['}', ';']).next().unwrap());
            let items = list.map_or(vec![rest], |list| list.split(',').collect());
            items.into_iter().map(|item| {
                item.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
            })
        });
        let module = path.split('/').next().unwrap();
        let others = named.filter(|name| *name != module).map(str::to_owned);
        imports.entry(module.to_owned()).or_default().extend(others);
    }
    imports.retain(|module, _| module != "lib" && module != "main");
    imports
}

#[test]
fn no_crate_has_an_import_circle() {
    for entry in fs::read_dir(CRATES).unwrap() {
        let source = entry.unwrap().path().join("src");
        let mut left = imports(&source);
        assert!(!left.is_empty(), "{}", source.display());
        let leaf = |left: &Imports| {
            let mut modules = left.iter();
            modules
                .find(|(_, used)| used.iter().all(|it| !left.contains_key(it)))
                .map(|it| it.0.clone())
        };
        while let Some(module) = leaf(&left) {
            left.remove(&module);
        }
        assert!(left.is_empty(), "{}: {left:#?}", source.display());
    }
}

#[test]
fn each_folder_of_core_imports_only_those_before_it() {
    let imports = imports(&Path::new(CRATES).join("core/src"));
    for (index, module) in CORE.iter().enumerate() {
        for later in &CORE[index + 1..] {
            assert!(!imports[*module].contains(*later), "{module} imports {later}");
        }
    }
}
