//! Source lines from debug information, read with binutils so that we carry no DWARF reader.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};

use super::code::Symbol;

const DEBUG_ROOT: &str = "/usr/lib/debug";
const NOTE_BUILD_ID: u32 = 3;

/// A file with the debug information of the very build that is running.
pub struct DebugInfo {
    file: PathBuf,
    symbol_table: String,
}

impl DebugInfo {
    /// Looks where distributions put it, unless a file is given. Errors complete "needs ...".
    pub fn find(module: Option<&str>, given: Option<&Path>) -> Result<Self> {
        let running = running_build_id(module);
        let mut failure = anyhow!(
            "the debug symbols of {} (a -dbg, -dbgsym or debuginfo package), or --debug-info FILE",
            module.map_or("this kernel".to_owned(), |module| format!("the module {module}"))
        );
        let files =
            given.map_or_else(|| candidates(module, running.as_deref()), |it| vec![it.into()]);
        for file in files.into_iter().filter(|file| file.is_file()) {
            match Self::open(&file, running.as_deref()) {
                Ok(Some(found)) => return Ok(found),
                Ok(None) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// `None` for a file without line numbers.
    fn open(file: &Path, running: Option<&str>) -> Result<Option<Self>> {
        let file = std::path::absolute(file)?;
        let headers = binutils("readelf", &["-SnW"], &file, &[])?;
        if !headers.contains("debug_line") {
            return Ok(None);
        }
        // The lines of another build would look right and be wrong.
        ensure!(
            running.is_none_or(|id| headers.contains(&format!("Build ID: {id}"))),
            "debug symbols of the running build; {} is of another",
            file.display()
        );
        Ok(Some(Self { symbol_table: binutils("objdump", &["-t"], &file, &[])?, file }))
    }

    /// For each offset from the symbol: `file:line (function)`, then the lines it was inlined at.
    pub fn lines(&self, symbol: &Symbol, offsets: &[u64]) -> Result<Vec<Vec<String>>> {
        let (start, section) = place_of(&self.symbol_table, &symbol.name).with_context(|| {
            format!(
                "debug symbols with exactly one {}; {} has not",
                symbol.name,
                self.file.display()
            )
        })?;
        // A module is not linked yet, so its addresses count from the start of their section.
        let mut options = vec!["-a", "-f", "-i"];
        options.extend(symbol.module.iter().flat_map(|_| ["-j", section]));
        options.push("-e");
        let addresses: Vec<_> = offsets.iter().map(|it| format!("{:#x}", start + it)).collect();
        Ok(parse_lines(&binutils("addr2line", &options, &self.file, &addresses)?))
    }
}

fn binutils(tool: &str, options: &[&str], file: &Path, rest: &[String]) -> Result<String> {
    let mut command = Command::new(tool);
    command.args(options).arg(file).args(rest).stdin(Stdio::null());
    // Some builds would otherwise ask a server for what they miss.
    let output = command.env("LC_ALL", "C").env_remove("DEBUGINFOD_URLS").output();
    let output = output.map_err(|_| anyhow!("{tool}, from the package binutils"))?;
    ensure!(
        output.status.success(),
        "debug symbols that {tool} can read, unlike {}",
        file.display()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn candidates(module: Option<&str>, build_id: Option<&str>) -> Vec<PathBuf> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let modules = format!("/lib/modules/{release}");
    let by_id = build_id.and_then(|id| id.split_at_checked(2));
    let mut files: Vec<_> = by_id
        .iter()
        .map(|(head, tail)| format!("{DEBUG_ROOT}/.build-id/{head}/{tail}.debug"))
        .collect();
    let Some(module) = module else {
        files.push(format!("{DEBUG_ROOT}/boot/vmlinux-{release}"));
        files.push(format!("{DEBUG_ROOT}{modules}/vmlinux"));
        files.push(format!("{modules}/build/vmlinux"));
        return files.into_iter().map(PathBuf::from).collect();
    };
    let index = fs::read_to_string(format!("{modules}/modules.dep")).unwrap_or_default();
    let stems = index.lines().filter_map(|line| Some(line.split_once(".ko")?.0));
    for stem in stems.filter(|stem| stem.replace('-', "_").rsplit('/').next() == Some(module)) {
        let file = format!("{modules}/{stem}.ko");
        files.extend([format!("{DEBUG_ROOT}{file}"), format!("{DEBUG_ROOT}{file}.debug"), file]);
    }
    files.into_iter().map(PathBuf::from).collect()
}

fn running_build_id(module: Option<&str>) -> Option<String> {
    let path = module.map_or("/sys/kernel/notes".to_owned(), |module| {
        format!("/sys/module/{module}/notes/.note.gnu.build-id")
    });
    let notes = fs::read(path).ok()?;
    let mut rest = &notes[..];
    loop {
        let (header, body) = rest.split_at_checked(12)?;
        let [name_size, size, kind]: [u32; 3] = bytemuck::pod_read_unaligned(header);
        let (name, body) = body.split_at_checked((name_size as usize).next_multiple_of(4))?;
        if name == b"GNU\0" && kind == NOTE_BUILD_ID {
            return Some(body.get(..size as usize)?.iter().map(|it| format!("{it:02x}")).collect());
        }
        rest = body.get((size as usize).next_multiple_of(4)..)?;
    }
}

/// The value and section of a function in the output of `objdump -t`.
fn place_of<'a>(symbol_table: &'a str, name: &str) -> Option<(u64, &'a str)> {
    let mut lines = symbol_table.lines().filter(|line| line.rsplit(' ').next() == Some(name));
    let (left, _) = lines.next().filter(|_| lines.next().is_none())?.split_once('\t')?;
    Some((u64::from_str_radix(left.split(' ').next()?, 16).ok()?, left.rsplit(' ').next()?))
}

/// `addr2line -afi` prints an address, then a function and a place for each level of inlining.
fn parse_lines(output: &str) -> Vec<Vec<String>> {
    let mut all: Vec<Vec<String>> = Vec::new();
    let mut lines = output.lines();
    while let Some(line) = lines.next() {
        if line.starts_with("0x") {
            all.push(Vec::new());
        } else if let (Some(place), Some(levels)) = (lines.next(), all.last_mut()) {
            let place = place.split(" (").next().and_then(|place| place.rsplit('/').next());
            levels.extend(place.filter(|it| !it.contains('?')).map(|it| format!("{it} ({line})")));
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_binutils_print() {
        let table = "00000000000014f0 g     F .text\t0000000000000339 tap_handle_frame\n\
                     0000000000000010 l     F .text\t0000000000000009 twice\n\
                     0000000000000020 l     F .text\t0000000000000009 twice\n";
        assert_eq!(place_of(table, "tap_handle_frame"), Some((0x14f0, ".text")));
        assert_eq!((place_of(table, "twice"), place_of(table, "frame")), (None, None));

        let output = "0x10\ninner\n/src/a/ring.h:51 (discriminator 1)\nouter\n/src/tap.c:330\n\
                      0x20\n??\n??:0\n";
        assert_eq!(parse_lines(output), [vec!["ring.h:51 (inner)", "tap.c:330 (outer)"], vec![]]);
    }
}
