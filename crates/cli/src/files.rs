//! Output files that appear whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use dropsleuth_core::format;
use dropsleuth_core::model::Recording;
use tempfile::NamedTempFile;

use crate::interrupt;

/// Replaces `path` once `fill` has written everything; on failure the old file stays.
pub fn write_whole(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let write = || -> Result<()> {
        let fill_file = |file: &File| -> Result<()> {
            let mut writer = BufWriter::new(file);
            fill(&mut writer)?;
            Ok(writer.flush()?)
        };
        if is_stream(path) {
            return fill_file(&File::options().write(true).open(path)?);
        }
        // Ctrl-C would leave the draft behind.
        interrupt::catch();
        let (draft, target) = draft_for(path)?;
        fill_file(draft.as_file())?;
        draft.as_file().sync_all()?;
        draft.persist(target)?;
        Ok(())
    };
    write().with_context(|| cannot_write(path))
}

pub fn save_recording(path: &Path, recording: &Recording) -> Result<()> {
    write_whole(path, |out| Ok(format::write(recording, out)?))
}

/// Fails early, before a long observation whose result could not be saved.
pub fn check_writable(path: &Path) -> Result<()> {
    if is_stream(path) {
        return Ok(());
    }
    draft_for(path).map(drop).with_context(|| cannot_write(path))
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// Pipes and devices such as /dev/stdout must be written to, not replaced.
fn is_stream(path: &Path) -> bool {
    path.starts_with("/dev/stdout")
        || fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir())
}

fn draft_for(path: &Path) -> Result<(NamedTempFile, PathBuf)> {
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = target.parent().unwrap_or(Path::new("/"));
    if target.is_dir() {
        bail!("it is a folder");
    }
    if !folder.is_dir() {
        bail!("there is no folder {}", folder.display());
    }
    let old = fs::metadata(&target).map(|old| old.permissions());
    let draft = tempfile::Builder::new()
        .prefix(".dropsleuth-")
        .permissions(old.unwrap_or_else(|_| Permissions::from_mode(0o666)))
        .tempfile_in(folder)
        .map_err(|error| std::io::Error::from(error.kind()))?;
    Ok((draft, target))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_keeps_the_old_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("report");
        write_whole(&path, |out| Ok(out.write_all(b"good")?)).unwrap();
        let failed = write_whole(&path, |out| {
            out.write_all(b"half")?;
            bail!("disk full")
        });
        assert!(format!("{:#}", failed.unwrap_err()).contains("report: disk full"));
        assert_eq!(fs::read(&path).unwrap(), b"good");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
