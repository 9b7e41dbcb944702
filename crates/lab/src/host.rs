//! What the lab may and can do on this host.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use crate::netns::sysctl_path;

/// This host cannot show a fault, through no mistake of the lab's.
#[derive(Debug, thiserror::Error)]
#[error("this host cannot show it: {0}")]
pub struct Unsupported(pub(crate) String);

pub(crate) fn require_disposable() -> Result<()> {
    if std::env::var_os("DROPSLEUTH_DISPOSABLE_HOST").is_none_or(|value| value != "1") {
        bail!(Unsupported(
            "it changes the whole host; set DROPSLEUTH_DISPOSABLE_HOST=1 in a throw-away machine"
                .into()
        ));
    }
    Ok(())
}

/// A host-wide setting that is put back when this is dropped.
pub(crate) struct HostSetting {
    path: PathBuf,
    before: String,
}

impl HostSetting {
    pub fn change(key: &str, value: impl ToString) -> Result<Self> {
        require_disposable()?;
        let path = sysctl_path(key);
        let before = fs::read_to_string(&path).with_context(|| format!("cannot read {key}"))?;
        fs::write(&path, value.to_string()).with_context(|| format!("cannot set {key}"))?;
        Ok(Self { path, before })
    }
}

impl Drop for HostSetting {
    fn drop(&mut self) {
        let _ = fs::write(&self.path, &self.before);
    }
}
