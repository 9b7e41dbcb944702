//! Throw-away files.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

pub struct Files(TempDir);

impl Files {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    pub fn add(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }
}

/// A file system of 256 KiB. Needs root, and unmounts when dropped.
pub struct SmallDisk(TempDir);

impl SmallDisk {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut mount = Command::new("mount");
        mount.args(["-t", "tmpfs", "-o", "size=256k", "tmpfs"]).arg(folder.path());
        assert!(mount.status().unwrap().success());
        Self(folder)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Fills it but for `room` bytes, with a file named `filler`.
    pub fn fill(&self, room: u64) {
        let path = self.path().join("filler");
        fs::write(&path, vec![0; 1 << 20]).unwrap_err();
        let filler = fs::File::options().write(true).open(path).unwrap();
        filler.set_len(filler.metadata().unwrap().len() - room).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.path()).status();
    }
}
