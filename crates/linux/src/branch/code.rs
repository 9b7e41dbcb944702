//! The running kernel's functions and their machine code.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Result, bail};
use dropsleuth_core::text::list;

/// The last symbol of a module has no next one to end it. No real function is this long.
const LONGEST_FUNCTION: u64 = 1 << 16;
const ELF_LOAD: u64 = 1;

#[derive(Debug, Clone, PartialEq)]
pub struct Symbol {
    pub address: u64,
    pub name: String,
    pub module: Option<String>,
}

/// The text symbols of `/proc/kallsyms`, by address.
pub struct Kallsyms(Vec<Symbol>);

impl Kallsyms {
    pub fn read() -> io::Result<Self> {
        Ok(Self::parse(&fs::read_to_string("/proc/kallsyms")?))
    }

    pub fn parse(text: &str) -> Self {
        let symbol = |line: &str| {
            let mut words = line.split_ascii_whitespace();
            let address = u64::from_str_radix(words.next()?, 16).ok()?;
            words.next().filter(|kind| ["t", "T", "w", "W"].contains(kind))?;
            let name = words.next().filter(|name| !name.starts_with(['.', '$']))?.to_owned();
            let module = words.next().map(|module| module.trim_matches(['[', ']']).to_owned());
            Some(Symbol { address, name, module })
        };
        let mut symbols: Vec<_> = text.lines().filter_map(symbol).collect();
        symbols.sort_by_key(|symbol| symbol.address);
        Self(symbols)
    }

    /// Takes `NAME` or `MODULE:NAME`. A name also finds its compiler-made copy, `NAME.isra.0`.
    pub fn find(&self, wanted: &str) -> Result<&Symbol> {
        let (module, name) = wanted.split_once(':').map_or((None, wanted), |it| (Some(it.0), it.1));
        let module = module.map(|module| module.replace('-', "_"));
        let in_module = |symbol: &&Symbol| module.is_none() || symbol.module == module;
        let is_copy = |symbol: &&Symbol| {
            let suffix = symbol.name.strip_prefix(name);
            suffix.is_some_and(|suffix| suffix.starts_with('.') && !suffix.contains(".cold"))
        };
        let all = || self.0.iter().filter(in_module);
        let mut found: Vec<_> = all().filter(|symbol| symbol.name == name).collect();
        if found.is_empty() {
            found = all().filter(is_copy).collect();
        }
        match found[..] {
            [only] => Ok(only),
            [] => bail!(
                "this kernel has no function {wanted:?}: it may be inlined, or its module may \
                 not be loaded; `dropsleuth trace` names the functions that drop"
            ),
            _ => {
                let names = found.iter().map(|symbol| match &symbol.module {
                    Some(module) => format!("{module}:{}", symbol.name),
                    None => symbol.name.clone(),
                });
                bail!("{wanted:?} names several functions: {}", list(names, 8))
            }
        }
    }

    /// The function, and the parts of it that the compiler moved away as unlikely to run.
    pub fn parts<'a>(&'a self, function: &'a Symbol) -> impl Iterator<Item = &'a Symbol> {
        let cold = format!("{}.cold", function.name);
        let is_part =
            move |it: &&Symbol| it.module == function.module && it.name.starts_with(&cold);
        [function].into_iter().chain(self.0.iter().filter(is_part))
    }

    pub fn extent(&self, symbol: &Symbol) -> Range<u64> {
        let next = self.0.get(self.0.partition_point(|other| other.address <= symbol.address));
        let longest = symbol.address.saturating_add(LONGEST_FUNCTION);
        symbol.address..next.map_or(longest, |next| next.address.min(longest))
    }

    /// The symbol that holds this address.
    pub fn at(&self, address: u64) -> Option<&Symbol> {
        let symbol = self.0[..self.0.partition_point(|symbol| symbol.address <= address)].last()?;
        self.extent(symbol).contains(&address).then_some(symbol)
    }
}

/// Reads kernel memory from `/proc/kcore`, which is laid out as a 64-bit ELF core file.
pub fn read_memory(wanted: Range<u64>) -> io::Result<Vec<u8>> {
    let core = File::open("/proc/kcore")?;
    let number = |offset: u64, size: usize| {
        let mut bytes = [0; 8];
        core.read_exact_at(&mut bytes[..size], offset).map(|()| u64::from_le_bytes(bytes))
    };
    let (table, entry_size, entries) = (number(32, 8)?, number(54, 2)?, number(56, 2)?);
    for entry in (0..entries).map(|index| table + index * entry_size) {
        let (offset, start) = (number(entry + 8, 8)?, number(entry + 16, 8)?);
        let end = start.saturating_add(number(entry + 32, 8)?);
        if number(entry, 4)? == ELF_LOAD && (start..end).contains(&wanted.start) {
            let mut code = vec![0; (wanted.end.min(end) - wanted.start) as usize];
            core.read_exact_at(&mut code, offset + (wanted.start - start))?;
            return Ok(code);
        }
    }
    Err(io::Error::other("the function's address is not in it"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "1000 T udp_rcv\n1100 t ip_rcv_core.isra.0\n1200 t udp_rcv.cold\n1300 D table\n\
        9100 t xmit\t[tun]\n9000 t xmit\t[nf_nat]\n";

    #[test]
    fn finds_one_function_or_says_why_not() {
        let symbols = Kallsyms::parse(TEXT);
        let address = |name| symbols.find(name).map(|it| it.address).map_err(|it| it.to_string());
        assert_eq!(address("ip_rcv_core"), Ok(0x1100));
        assert_eq!(address("nf-nat:xmit"), Ok(0x9000));
        assert!(address("xmit").unwrap_err().contains("nf_nat:xmit and tun:xmit"));
        assert!(address("table").is_err() && address("udp").is_err());
        let parts = symbols.parts(symbols.find("udp_rcv").unwrap());
        let starts: Vec<_> = parts.map(|part| symbols.extent(part).start).collect();
        assert_eq!(starts, [0x1000, 0x1200]);
    }
}
