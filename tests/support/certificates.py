import subprocess

from tests.support.programs import require_program


def create_self_signed_certificate(output_directory, name="server", **process_options):
    """Return the paths of a certificate for 127.0.0.1 and of its key."""
    command = [require_program("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-nodes", "-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    command += ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
    subprocess.run(command, cwd=output_directory, check=True, capture_output=True, **process_options)
    return output_directory / f"{name}.crt", output_directory / f"{name}.key"
