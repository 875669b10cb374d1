from tests.support.trainer import model_types_page


def test_the_page_is_what_make_generate_writes():
    assert model_types_page.PAGE.read_text() == model_types_page.render()
