"""The commands that submit and control jobs. Start with `submit`; `job_flags` has their flags."""
