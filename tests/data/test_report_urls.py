"""`strata run` with a bucket for its parameters and its report."""

from tests.support import clouds
from tests.support.cli import Cli
from tests.support.folders import write_folder
from tests.support.sales import ANNOTATED


def test_a_report_goes_to_a_bucket_and_one_that_cannot_stops_no_other(aws, tmp_path):
    (s3 := aws.client("s3")).create_bucket(Bucket="run-reports")
    s3.put_object(Bucket="run-reports", Key="values.yaml", Body=b"region: south")
    nb = write_folder(tmp_path / "nb", ANNOTATED)
    outs = ["--out", "s3://no-such-bucket/a.md", "--out", "s3://run-reports/{region}.md"]
    variables = clouds.NO_REAL_CLOUDS | {
        "FSSPEC_S3_ENDPOINT_URL": aws.url,
        "AWS_ENDPOINT_URL": aws.url,
    }
    done = Cli(tmp_path)(
        "run", nb, "-f", "s3://run-reports/values.yaml", *outs, status=1, **variables
    )
    assert "cannot write s3://no-such-bucket/a.md" in done.err
    assert b"south 30" in s3.get_object(Bucket="run-reports", Key="south.md")["Body"].read()
