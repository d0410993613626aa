"""The environments in which jobs with `--requirements` run.

An environment is built once, by the first job that needs it, and is named for everything that
decides what is installed. Later jobs of the same user share it, so no job may change it: it is
write-protected, and a job that might install something runs in a copy of its own.

`builder.py` says what each kind of requirements file must provide. `plan.py` turns that into the
shell scripts that must run before a job, and the job's variables. Their output is in the job's log.
"""
