from .base import View as View
from .figures import Figure as Figure
