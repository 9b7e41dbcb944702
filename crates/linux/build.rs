//! Compiles each `src/bpf/NAME.bpf.c` to `$OUT_DIR/NAME.bpf.o`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use libbpf_cargo::SkeletonBuilder;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src/bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let libbpf_headers = env::var("DEP_BPF_INCLUDE")?;
    for entry in fs::read_dir("src/bpf")? {
        let entry = entry?;
        let file = entry.file_name();
        let Some(name) = file.to_str().and_then(|file| file.strip_suffix(".bpf.c")) else {
            continue;
        };
        SkeletonBuilder::new()
            .source(entry.path())
            .obj(out.join(format!("{name}.bpf.o")))
            .clang(&clang)
            // Newer clangs default to instructions that old kernels refuse.
            .clang_args(["-Wall", "-mcpu=v2", "-I", &libbpf_headers])
            .build()
            .map_err(|error| {
                eprintln!("{error:?}");
                format!("cannot compile {name}.bpf.c with {clang}; `make build` installs the tools")
            })?;
    }
    Ok(())
}
